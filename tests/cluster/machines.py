"""sysfs trees in the shapes of real servers, numbered as Linux numbers them."""

GIB = 1 << 30


def write_files(root, files):
    for name, text in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    return root


def machine(root, cores, gib, sockets=1):
    """A NUMA node for each entry. A core has two threads; half the memory holds cached files."""
    files, total = {}, sum(cores)
    for node, (count, size) in enumerate(zip(cores, gib, strict=True)):
        first, kib = sum(cores[:node]), size << 20
        spans = [f"{at}-{at + count - 1}" for at in (first, total + first) if count]
        files[f"node/node{node}/cpulist"] = ",".join(spans)
        sizes = {
            "MemTotal": kib,
            "MemFree": kib // 4,
            "Active(file)": 0,
            "Inactive(file)": kib // 2,
        }
        rows = [f"Node {node} {name}: {value:>12} kB" for name, value in sizes.items()]
        files[f"node/node{node}/meminfo"] = "\n".join([*rows, f"Node {node} HugePages_Total: 0"])
    files["node/has_memory"] = ",".join(str(node) for node, size in enumerate(gib) if size)
    for cpu in range(2 * total):
        files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = (
            f"{cpu % total},{cpu % total + total}"
        )
        files[f"cpu/cpu{cpu}/topology/physical_package_id"] = cpu % total * sockets // total
    write_files(root / "devices/system", files)
    return root
