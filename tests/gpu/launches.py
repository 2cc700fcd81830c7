"""Recording kernel launches, and compiling them for a GPU that is not there.

The process must not have Triton's interpreter on.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from unittest import mock

import triton
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptx_version_from_options
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

SMALL = 4096  # bytes of shared memory: a twenty-fifth of what any card has


@cache
def _backend(architecture: int):
    return make_backend(GPUTarget("cuda", architecture, 32))


@dataclass(frozen=True)
class Launch:
    source: ASTSource
    options: dict

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def constants(self) -> dict:
        """Those in capitals. A layout is given by its name."""
        named = {self.source.fn.arg_names[at]: v for (at, *_), v in self.source.constants.items()}
        return {name: getattr(v, "name", v) for name, v in named.items() if name.isupper()}

    def __str__(self) -> str:
        pointers = (kind for kind in self.source.signature.values() if kind.startswith("*"))
        return f"{self.name}({', '.join(pointers)}) {self.constants}"

    def compiled(self, architecture: int) -> CompiledKernel:
        return triton.compile(self.source, _backend(architecture).target, self.options)

    def shared_bytes(self, architectures: Iterable[int]) -> dict[int, int]:
        """As `compiled` has them, from only the passes up to the one that allocates them.

        Those run once for each generation of cards, and for a SMALL need only once.
        """
        backend, context = _backend(80), ir.context()
        options = backend.parse_options(dict(self.options))
        ir.load_dialects(context)
        backend.load_dialects(context)
        hooks = backend.get_codegen_implementation(options), backend.get_module_map()
        module = self.source.make_ir(backend.target, options, *hooks, context)
        text = backend.make_ttir(module, {}, options, 80).str_nodebug()
        with tempfile.NamedTemporaryFile("w") as file:
            file.write(text)
            file.flush()
            allocated = cache(partial(self._allocated, file.name, context))
            return {
                at: allocated(at // 10 * 10 if allocated(80) > SMALL else 80)
                for at in architectures
            }

    def _allocated(self, path: str, context, architecture: int) -> int:
        backend, module = _backend(architecture), ir.parse_mlir_module(path, context)
        module.context, options = context, backend.parse_options(dict(self.options))
        module = backend.make_ttgir(module, {}, options, architecture)
        manager = ir.pass_manager(context)
        passes.ttgpuir.add_combine_tensor_select_and_if(manager)
        passes.ttgpuir.add_allocate_warp_groups(manager)
        passes.convert.add_scf_to_cf(manager)
        version = get_ptx_version_from_options(options, architecture)
        nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, architecture, version)
        manager.run(module, "allocate")
        return module.get_int_attr("ttg.shared")


@contextmanager
def recording() -> Iterator[dict[str, Launch]]:
    """Inside, nothing runs. Launches that Triton would compile alike are recorded once."""
    launches, backend = {}, _backend(80)

    @cache
    def binder(kernel):
        return create_function_from_signature(kernel.signature, kernel.params, backend)

    def record(kernel, *args, grid, warmup, **kwargs):
        bound, specialization, options = binder(kernel)(*args, **kwargs)
        key = f"{kernel.fn} {specialization} {options}"
        if key not in launches:
            _, *source = kernel._pack_args(backend, kwargs, bound, specialization, options)
            launches[key] = Launch(ASTSource(kernel, *source), options)

    with mock.patch.object(JITFunction, "run", record):
        yield launches


def _dump(kernel: CompiledKernel, what: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, what, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def spilled_bytes(kernel: CompiledKernel) -> int:
    return int(re.search(r"STACK:(\d+)", _dump(kernel, "-res-usage"))[1])


def loops(kernel: CompiledKernel) -> list[list[str]]:
    """The machine instructions of each loop that uses tensor cores."""
    listed = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", _dump(kernel, "-sass"))
    code = {int(address, 16): text for address, text in listed}
    jumps = ((at, re.search(r"BRA.*0x([0-9a-f]+)", text)) for at, text in code.items())
    bodies = (
        [text for at, text in code.items() if int(jump[1], 16) <= at <= end]
        for end, jump in jumps
        if jump
    )
    return [body for body in bodies if any("MMA" in text for text in body)]
