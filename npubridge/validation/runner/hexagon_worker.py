"""The program that holds Qualcomm's libraries. Its text is sent to another Python."""

from __future__ import annotations

from typing import Any


def serve_qualcomm() -> None:
    """Answer each request on standard input with an error or a result."""
    import os
    import pickle
    import subprocess
    import sys
    import tempfile
    from importlib import import_module
    from pathlib import Path

    chip, chip_number = "SM8650", "57"  # a Snapdragon 8 Gen 3, to LiteRT and to QNN
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    held: dict[Any, Any] = {}

    def start() -> None:
        qnn, runtime, _ = map(import_module, ("onnxruntime_qnn", "onnxruntime", "onnx"))
        runtime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())

    def keep(content: bytes) -> None:
        held["file"] = content

    def compile_file(content: bytes) -> Any:
        libraries = import_module("onnxruntime_qnn").LIB_DIR_FULL_PATH
        litert = Path(str(import_module("ai_edge_litert").__file__)).parent
        with tempfile.TemporaryDirectory() as folder:
            source, result = Path(folder, "model.tflite"), Path(folder, "compiled.tflite")
            source.write_bytes(content)
            flags = {"cmd": "apply", "model": source, "o": result, "soc_manufacturer": "Qualcomm"}
            flags.update(soc_model=chip, libs=litert / "vendors/qualcomm/compiler")
            finished = subprocess.run(
                [litert / "tools/apply_plugin_main", *(f"--{k}={v}" for k, v in flags.items())],
                env={**os.environ, "LD_LIBRARY_PATH": f"{libraries}:{litert}"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
            )
            if finished.returncode:
                lines = (finished.stderr + finished.stdout).splitlines()
                errors = [
                    line.rpartition("ERROR")[2].strip(" ]:") for line in lines if "ERROR" in line
                ]
                raise RuntimeError(" | ".join(errors[-3:]) or f"status {finished.returncode}")
            keep(result.read_bytes())
        return held["file"]

    def load(index: int, options: bytes, inputs: Any, outputs: Any) -> None:
        """An op's options say where in the file its QNN context lies."""
        qnn, runtime, numpy = map(import_module, ("onnxruntime_qnn", "onnxruntime", "numpy"))
        helper, place = (
            import_module("onnx.helper"),
            import_module("flatbuffers.flexbuffers").Loads(options),
        )
        node = helper.make_node(
            "EPContext",
            *([name for name, _, _ in side] for side in (inputs, outputs)),
            name=place["name"],
            domain="com.microsoft",
            embed_mode=1,
            ep_cache_context=held["file"][place["bytecode_offset"] :][: place["bytecode_size"]],
            source=qnn.EP_NAME,
            main_context=1,
            partition_name=place["name"],
        )

        def port(name: str, dtype: str, shape: Any) -> Any:
            kind = helper.np_dtype_to_tensor_dtype(numpy.dtype(dtype))
            return helper.make_tensor_value_info(name, kind, shape)

        ports = ([port(*each) for each in side] for side in (inputs, outputs))
        wrapper = helper.make_model(
            helper.make_graph([node], "partition", *ports),
            opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
            ir_version=10,
        )
        settings = runtime.SessionOptions()
        devices = [each for each in runtime.get_ep_devices() if each.ep_name == qnn.EP_NAME]
        backend = {"backend_path": qnn.get_qnn_htp_path(), "soc_model": chip_number}
        settings.add_provider_for_devices(devices[:1], backend)
        held[index] = runtime.InferenceSession(wrapper.SerializeToString(), settings), inputs

    def run(index: int, stored: list[bytes]) -> list[bytes]:
        session, inputs = held[index]
        feeds = {
            name: import_module("numpy").frombuffer(content, dtype).reshape(shape)
            for (name, dtype, shape), content in zip(inputs, stored)
        }
        return [result.tobytes() for result in session.run(None, feeds)]

    actions: dict[str, Any] = {"start": start, "keep": keep, "compile": compile_file}
    actions.update(load=load, run=run)
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        action, *arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = "", actions[action](*arguments)
        except Exception as error:  # ONNX Runtime's errors share no narrower one.
            answer = " ".join(str(error).split()) or repr(error), None
        pickle.dump(answer, answers)
        answers.flush()
