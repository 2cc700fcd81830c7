"""Finding the GPUs that the user names, without starting CUDA on them."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from moeray.kernels.gpu.limits import OLDEST_ARCHITECTURE
from moeray.kernels.gpu.toolchain import dotted
from moeray.workers.errors import UserError
from moeray.workers.machine.topology import read_setting

_PACKAGES = {"torch": "torch", "triton": "triton", "pynvml": "nvidia-ml-py"}  # by module
_DRIVERS = {12: 525, 13: 580}  # the oldest for each major version of CUDA


@dataclass(frozen=True)
class Card:
    name: str
    architecture: tuple[int, int]
    free_bytes: int
    numa_node: int | None = None

    def require_supported(self) -> None:
        if self.architecture < OLDEST_ARCHITECTURE:
            raise UserError(
                f"The {self.name} has compute capability {dotted(self.architecture)}, "
                "but the kernels need 8.0 (RTX 30 series, A100) or later. Use --device cpu."
            )


def numa_node_of(address: str, sysfs: Path = Path("/sys")) -> int | None:
    """Of a PCI device, if the firmware says. NVML writes its domain with eight digits."""
    node = read_setting(sysfs / "bus/pci/devices" / address[-12:].lower() / "numa_node")
    return int(node) if node.isdigit() else None


def find_card(index: int) -> Card:
    """`index` counts as torch does, so CUDA_VISIBLE_DEVICES applies."""
    if missing := [package for module, package in _PACKAGES.items() if not find_spec(module)]:
        raise UserError(
            f"A GPU needs packages that are not installed: {', '.join(missing)}. Install moeray "
            "again with its gpu extra, as in `pip install '.[gpu]'`, or use --device cpu."
        )
    import pynvml
    import torch

    if torch.version.cuda is None:
        raise UserError(
            f"torch {torch.__version__} was built without CUDA. Install a CUDA build of it, "
            "or use --device cpu."
        )
    try:
        found = torch.cuda.get_device_properties(index)
    except (RuntimeError, AssertionError) as error:  # the second is for an index out of range
        _require_driver(torch.__version__, torch.version.cuda)
        if index >= (count := torch.cuda.device_count()):
            raise UserError(
                f"There is no cuda:{index}: {count} GPUs are visible. Check nvidia-smi and "
                "CUDA_VISIBLE_DEVICES, or use --device cpu."
            ) from None
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UserError(
            f"CUDA cannot start on cuda:{index}: {cause}. Check nvidia-smi, or use --device cpu."
        ) from None
    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{found.uuid}")
        free = pynvml.nvmlDeviceGetMemoryInfo(handle).free
        node = numa_node_of(pynvml.nvmlDeviceGetPciInfo(handle).busId)
    except pynvml.NVMLError:  # as for a MIG slice. Asking CUDA leaves a context on the card.
        free, node = torch.cuda.mem_get_info(index)[0], None
    card = Card(found.name, (found.major, found.minor), free, node)
    card.require_supported()
    return card


def _require_driver(torch_version: str, cuda: str) -> None:
    """Asked only once CUDA has failed, since a compatibility package may let an old one serve."""
    import pynvml

    major = int(cuda.partition(".")[0])  # a driver serves every release of its own major version
    driver = f"driver {_DRIVERS[major]} or later" if major in _DRIVERS else "a driver for that"
    needs = f"torch {torch_version} is built for CUDA {cuda}, and needs {driver}"
    try:
        pynvml.nvmlInit()
        installed = pynvml.nvmlSystemGetDriverVersion()
        serves = pynvml.nvmlSystemGetCudaDriverVersion()  # 12040 is 12.4
    except pynvml.NVMLError as error:
        raise UserError(
            f"No NVIDIA driver answers ({error}). {needs}. Install one, or reboot if it has just "
            "been updated; a container needs `--gpus all`. Or use --device cpu."
        ) from None
    if serves // 1000 < major:
        raise UserError(
            f"The NVIDIA driver is too old: {installed} serves CUDA up to {serves // 1000}."
            f"{serves % 1000 // 10}, but {needs}. Update the driver, install a build of torch for "
            f"CUDA {serves // 1000}, or use --device cpu."
        ) from None
