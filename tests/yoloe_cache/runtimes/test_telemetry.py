from tests.support.processes import run_python


def test_the_runtimes_report_nothing():
    code = """
        import os, sys
        os.environ["CI"] = "true"  # Keeps OpenVINO quiet even if this test fails.
        del os.environ["ORT_DISABLE_TELEMETRY"]
        sys.modules["onnxruntime"] = sys  # The same for ONNX Runtime.
        from yoloe_cache.runtimes import onnx_runtime, openvino_runtime
        assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
        assert not [name for name in sys.modules if name.startswith("openvino_telemetry")]
        print(openvino_runtime.openvino.convert_model.__name__)
    """
    assert run_python(code) == "convert_model\n"
