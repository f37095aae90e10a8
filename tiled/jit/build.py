"""The child process that turns one compiled module into an object file.

numba only translates here. LLVM then optimises the module as a whole, once. The request comes on
standard input, and a line for each CPU's build leaves on standard output.
"""

# ruff: noqa: E402

import gc
import importlib
import inspect
import json
import os
import re
import sys
from typing import Any

from llvmlite import binding

# numba's import fails where executable memory is denied. This process runs no compiled code.
binding.check_jit_execution = lambda: None

from numba import types
from numba.core import codegen

from tiled.errors import ConfigError
from tiled.jit import compiled
from tiled.jit.artifact import REFUSED, Build, digest_of
from tiled.jit.lowering import View
from tiled.jit.machine import ARCH, ASSEMBLY, GENERIC_CPU


def _skip_machine_code() -> None:
    """Stop numba from linking, optimising and emitting each function alone: most of its time."""
    library = codegen.JITCodeLibrary
    library._optimize_functions = lambda self, module: None
    library.finalize = lambda self: setattr(self, "_finalized", True)
    library.get_pointer_to_function = lambda self, name: 0
    codegen.JITCPUCodegen.set_env = lambda self, name, env: None


def _link(whole: Any, library: Any, linked: set[Any]) -> None:
    """Add a function's code to `whole`, and then the code of all that it calls."""
    if library in linked:
        return
    linked.add(library)
    module = library._final_module
    for function in module.functions:
        ours = not function.is_declaration and not function.name.startswith("_ZN5numba")
        if ours and b"alwaysinline" not in b" ".join(function.attributes):
            function.add_function_attribute("noinline")  # a hot loop keeps its registers
    whole.link_in(module, preserve=True)
    for called in library._linking_libraries:
        _link(whole, called, linked)


def _add_export(whole: Any, linked: set[Any], name: str, dispatcher: Any) -> int:
    """Compile an export into `whole`, with a C entry point. Return its number of arguments."""
    hints = inspect.get_annotations(dispatcher.py_func, eval_str=True)
    kinds = [hints[parameter] for parameter in inspect.signature(dispatcher.py_func).parameters]
    args = tuple(types.int64 if kind is int else View(kind) for kind in kinds)
    dispatcher.compile(args)
    result = dispatcher.overloads[args]
    returned = types.unliteral(result.signature.return_type)
    if returned not in (types.int64, types.boolean, types.none):
        raise TypeError(f"{name} returns {returned}; an export returns an int, a bool or nothing")
    declared = ["i64" if kind is int else "ptr" for kind in kinds]
    parameters = [f"{kind} %a{number}" for number, kind in enumerate(declared)]
    inner = result.fndesc.llvm_func_name
    module = binding.parse_assembly(f"""
        declare i32 @"{inner}"({", ".join(["ptr", "ptr", *declared])})
        define i64 @"export.{name}"({", ".join(parameters)}) nounwind {{
            %result = alloca i64
            %error = alloca ptr
            store i64 0, ptr %result
            call i32 @"{inner}"({", ".join(["ptr %result", "ptr %error", *parameters])})
            %value = load i64, ptr %result
            ret i64 %value
        }}""")
    whole.link_in(module)
    _link(whole, result.library, linked)
    return len(args)


def _retarget(text: str, arch: str) -> str:
    """Swap inline assembly for another CPU's. The result is for reading, not for running."""
    for name, ours in ASSEMBLY[ARCH].items():
        theirs = ASSEMBLY[arch][name]
        text = text.replace('"{}", "{}"'.format(*ours), '"{}", "{}"'.format(*theirs))
    return re.sub(r"^target .*$", "", text, flags=re.MULTILINE)


def _target(arch: str, cpu: str) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    native = arch == ARCH and not cpu
    return binding.Target.from_triple(f"{arch}-unknown-linux-gnu").create_target_machine(
        cpu=binding.get_host_cpu_name() if native else "" if cpu == GENERIC_CPU else cpu,
        features=binding.get_host_cpu_features().flatten() if native else "",
        opt=3,
        reloc="pic",
        codemodel="small",
    )


def _optimise(module: Any, target: Any) -> None:
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and not symbol.name.startswith("export."):
            symbol.linkage = "internal"
    tuning = binding.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization = tuning.slp_vectorization = True
    builder = binding.create_pass_builder(target, tuning)
    builder.getModulePassManager().run(module, builder)


def _sources(module_name: str) -> dict[str, str]:
    packages = {"tiled", module_name.partition(".")[0], "__main__"}
    files = (
        getattr(module, "__file__", None)
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in packages
    )
    return {file: digest_of(file) for file in files if file}


def main() -> None:
    request, output = json.load(sys.stdin), os.dup(1)
    os.dup2(2, 1)  # what a module prints must not mix with the build
    sys.path[:] = request["path"]
    gc.disable()  # a sixth of the time, and this process is about to end
    compiled.building = True
    compiled.options.update(request["options"])
    _skip_machine_code()

    try:
        namespace = vars(importlib.import_module(request["module"]))
    except ConfigError as error:
        os.write(output, os.fsencode(str(error)))
        os._exit(REFUSED)
    sources = _sources(request["module"]) | compiled.other_sources
    whole = binding.parse_assembly("")
    linked: set[Any] = set()
    exports = {
        name: _add_export(whole, linked, name, value)
        for name, value in namespace.items()
        if getattr(value, "exported", False) is True
    }
    if not exports:
        raise TypeError(f"{request['module']} exports nothing")

    # numba lets LLVM assume that no sum or product overflows. Hashes, checksums and the checks on
    # what a consumer wrote all count on wrapping.
    text = re.sub(r"= (add|sub|mul) nsw ", r"= \1 ", str(whole))
    # Nothing here reads what an exception was, and its description needs a relocation.
    text = re.sub(r'store ptr @"?\.const\.picklebuf[^,]*,', "store ptr null,", text)
    # An address in this process means nothing in another. Code that still uses one will not link.
    text = re.sub(
        r'^(@"?numba\.dynamic\.globals\S+) = .*', r"\1 = external global ptr", text, flags=re.M
    )
    with open(output, "w") as file:
        for cpu in request["cpus"]:
            code = _emit(text, cpu, request["assembly"])
            print(Build(sources, exports, code, compiled.notes).to_bytes().hex(), file=file)
    os._exit(0)  # a user's module may have started threads


def _emit(text: str, cpu: str, assembly_for: str) -> bytes:
    """An object file, or assembly if `assembly_for` names an architecture."""
    arch = assembly_for or ARCH
    target = _target(arch, cpu)
    whole = binding.parse_assembly(text if arch == ARCH else _retarget(text, arch))
    whole.triple, whole.data_layout = target.triple, str(target.target_data)
    _optimise(whole, target)
    if arch != ARCH:  # llvmlite can parse only this CPU's inline assembly, so print it as a call
        whole = binding.parse_assembly(_as_calls(str(whole), arch))
        return _as_instructions(target.emit_assembly(whole), arch).encode()
    code: bytes = (
        target.emit_assembly(whole).encode() if assembly_for else target.emit_object(whole)
    )
    return code


def _as_calls(text: str, arch: str) -> str:
    for name, assembly in ASSEMBLY[arch].items():
        text = text.replace('asm sideeffect "{}", "{}"'.format(*assembly), f"@inline_{name}")
        text += f"\ndeclare void @inline_{name}()"
    return text


def _as_instructions(text: str, arch: str) -> str:
    return re.sub(r"\b\w+\s+inline_(\w+)\S*", lambda call: ASSEMBLY[arch][call[1]].text, text)


if __name__ == "__main__":
    main()
