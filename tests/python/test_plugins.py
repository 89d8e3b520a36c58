import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
USE = """
    assert hr.devices()["toy"] == 1
    stream = hr.Stream("toy")
    stream.synchronize()
    program = hr.Program("toy")
    answer = program.add(lambda: 42, stream=stream)
    program.capture().replay().wait()
    print(stream.device, answer.value)
"""


@pytest.fixture
def build(tmp_path):
    def compile_plugin(source, *flags):
        library = tmp_path / "plug in" / "libtoy.so"
        library.parent.mkdir()
        command = ["cc", "-shared", "-fPIC", f"-I{ROOT}/include", ROOT / source, "-o", library]
        subprocess.run([*command, *flags], check=True)
        return library

    return compile_plugin


def installed(library):
    """The variables under which a package with an entry point for `library` is found."""
    site = library.parent
    (site / "toy_vendor.py").write_text(f"LIBRARY = {str(library)!r}\n")
    (site / "toy_vendor-1.dist-info").mkdir()
    (site / "toy_vendor-1.dist-info/METADATA").write_text("Name: toy-vendor\nVersion: 1\n")
    entry = "[headrace.backends]\ntoy = toy_vendor:LIBRARY\n"
    (site / "toy_vendor-1.dist-info/entry_points.txt").write_text(entry)
    return {"PYTHONPATH": os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])}


def test_a_plugin_is_found_by_the_variable_or_by_an_entry_point(script, build):
    library = build("examples/plugin/toy.c")
    assert script(USE, HEADRACE_PLUGINS=str(library)) == "toy:0 42\n"
    assert script("    import torch" + USE, **installed(library)) == "toy:0 42\n"


def test_a_table_that_is_too_old_is_refused_only_when_it_is_asked_for(script, build):
    library = build("tests/plugin/invalid_table.c", "-DABI=0", "-DSIZE=sizeof(hr_backend)")
    code = """
        hr.Stream("cpu").synchronize()
        assert "too old" in hr.devices()["toy"]
        hr.Stream("toy")
    """
    assert "DeviceError: toy, from the entry point" in script(code, status=1, **installed(library))


def test_a_missing_runtime_gives_its_reason_and_is_never_the_host(script):
    code = """
        found = hr.devices()
        assert found.pop("cpu") == 1
        for name, reason in found.items():
            if isinstance(reason, str):
                try:
                    hr.Stream(name)
                except hr.DeviceError as error:
                    assert reason in str(error)
                else:
                    sys.exit(name)
        print(*sorted(found))
    """
    assert "cuda" in script(code)


def test_device_memory_outlives_a_resize_until_its_task_lets_go(script, build):
    code = """
        import torch
        from headrace import _native
        from headrace.torch import _memory
        from support import tensors_on

        current = _native.Stream(_native.Device("toy"), 0)
        _memory.current_stream = lambda _: current

        def is_mapped(address):  # an allocation this large has a mapping of its own
            ranges = (line.split()[0].split("-") for line in open("/proc/self/maps"))
            return any(int(begin, 16) <= address < int(end, 16) for begin, end in ranges)

        for early in False, True:
            source, target = torch.ones(1 << 24), np.zeros(1 << 24, np.float32)
            address, storage = source.data_ptr(), source.untyped_storage()
            with tensors_on(_native.Device("toy")):
                task = hr.copy(target, source)._native
            if early:
                storage.resize_(0)
            task.settle()
            task.wait_on_current([])
            assert target.all() and is_mapped(address) != early
            storage.resize_(0)
            assert not is_mapped(address)
    """
    script(code, HEADRACE_PLUGINS=str(build("examples/plugin/toy.c")))
