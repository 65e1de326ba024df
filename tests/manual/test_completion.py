"""Tab in a real bash, after `hotlap --install-completion`."""

import os
import shutil
import subprocess
import sysconfig

import pytest

pty = pytest.importorskip("pty")
pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")

TYPED_AND_COMPLETED = [
    ("tu", "tune"),
    ("kernels ev", "kernels evaluate"),
    ("tune enc", "tune encoder.onnx"),
    ("tune encoder.onnx --tol", "tune encoder.onnx --tolerance"),
    ("run encoder.onnx --samples my", r"run encoder.onnx --samples my\ calls.npz"),
    ("tune encoder.onnx --goal th", "tune encoder.onnx --goal throughput"),
    ("bench encoder.onnx --device np", "bench encoder.onnx --device npu"),
    ("compare encoder.onnx --provider mi", "compare encoder.onnx --provider migraphx"),
]


def test_tab_completes_commands_flags_values_and_files(tmp_path):
    for name in ("encoder.onnx", "my calls.npz"):
        (tmp_path / name).touch()
    path = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"
    settings = {"cwd": tmp_path, "env": {"HOME": str(tmp_path), "PATH": path, "TERM": "dumb"}, "timeout": 600}
    subprocess.run(["bash", "-c", "hotlap --install-completion; exit $?"], check=True, capture_output=True, **settings)

    # Ctrl-T writes down the line as Tab left it, and Ctrl-U clears it, so nothing is run.
    keys = """bind -x '"\\C-t": echo "$READLINE_LINE" >>lines'\n"""
    keys += "".join(f"hotlap {typed}\t\x14\x15" for typed, _ in TYPED_AND_COMPLETED) + "exit\n"
    keyboard, terminal = pty.openpty()
    pytest.importorskip("tty").setraw(terminal)  # or the terminal itself acts on Ctrl-U
    os.write(keyboard, keys.encode())
    try:
        shell = ["bash", "--rcfile", tmp_path / ".bashrc", "-i"]
        subprocess.run(shell, stdin=terminal, capture_output=True, start_new_session=True, **settings)
    finally:
        os.close(keyboard)
        os.close(terminal)
    lines = (tmp_path / "lines").read_text().splitlines()
    assert [line.strip() for line in lines] == [f"hotlap {completed}" for _, completed in TYPED_AND_COMPLETED]
