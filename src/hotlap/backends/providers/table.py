"""Every provider that hotlap knows, in the order in which they are tried."""

from collections.abc import Callable

from hotlap.backends.providers import coreml, cuda, directml, intel, migraphx, qnn, vitisai, webgpu
from hotlap.backends.providers.provider import CPU_PROVIDER, Provider, Variant
from hotlap.hardware.chips import KINDS, PHOENIX, Chip

_ANY_GPU = ("*/gpu", "*/igpu")
_NOT_MACOS = ("linux", "win32")
_WORDS = ("True", "False")
_FP16, _INT8 = {"name": "fp16"}, {"name": "qdq", "signed": True}
_FP16_GRAPH = Variant("fp16", graph=_FP16, lossy=True)
_INT8_GRAPH = Variant("int8", graph=_INT8, lossy=True, kinds=KINDS)


def _ordinal(api: str) -> Callable[[Chip], str | None]:
    return lambda chip: str(chip.ordinals[api]) if api in chip.ordinals else None


def _swap_in(wheel: str) -> str:
    """Builds of ONNX Runtime share one module, so the plain one has to go first."""
    return f"pip uninstall -y onnxruntime && pip install {wheel}"


COREML = Provider(
    "coreml",
    "CoreMLExecutionProvider",
    drives=(*_ANY_GPU, "apple/npu", "*/cpu"),
    platforms=("darwin",),
    install="pip install --force-reinstall onnxruntime",
    cpu_note="Core ML is limited to the CPU.",
    device_key="MLComputeUnits",
    device_value=lambda chip: {"npu": "CPUAndNeuralEngine", "cpu": "CPUOnly"}.get(chip.kind, "CPUAndGPU"),
    lowers={"npu": "fp16", "ModelFormat=NeuralNetwork": "fp16", "AllowLowPrecisionAccumulationOnGPU=1": "fp16"},
    adjust=coreml.adjust,
    cache_options={"ModelCacheDirectory": "{}"},
    variants=(
        _FP16_GRAPH,
        Variant("all units, fp16", {"MLComputeUnits": "ALL"}, graph=_FP16, lossy=True, kinds=("npu",)),
        Variant("NeuralNetwork format", {"ModelFormat": coreml.NETWORK}, lossy=True, kinds=("gpu", "igpu")),
        Variant("fast prediction", {"SpecializationStrategy": "FastPrediction"}),
    ),
)

_AMD_WHEELS = "https://repo.radeon.com/rocm/manylinux"
MIGRAPHX = Provider(
    "migraphx",
    "MIGraphXExecutionProvider",
    drives=("amd/gpu", "amd/igpu"),
    platforms=("linux",),
    # Without --no-index, pip would prefer a later wheel that was built for another ROCm.
    install=_swap_in(f"--no-index --no-deps onnxruntime-migraphx -f {_AMD_WHEELS}/rocm-rel-7.2/")
    + "  # with your ROCm's version. From ROCm 10, keep onnxruntime and add AMD's plugin onnxruntime-ep-migraphx",
    plugin=migraphx.PLUGIN,
    plugin_package="onnxruntime-ep-migraphx",
    libraries_fix="install the ROCm and MIGraphX releases that the wheel was built for, as AMD's guide to it says",
    device_key="device_id",
    device_value=_ordinal("hip"),
    file_keys=tuple(prefix + migraphx.TABLE for prefix in migraphx.PREFIXES),
    lowers={f"{prefix}{to}_enable=1": to for to in ("fp16", "bf16", "fp8", "int8") for prefix in migraphx.PREFIXES},
    memory_key="migraphx_mem_limit",
    memory_note="MIGraphX does not enforce a memory limit.",
    enforces_memory=False,
    use_cache=migraphx.use_cache,
    adjust=migraphx.adjust,
    prepare=migraphx.start_rocm,
    variants=(
        Variant("fp16", {"migraphx_fp16_enable": "1"}, lossy=True),
        Variant("bf16", {"migraphx_bf16_enable": "1"}, lossy=True),
        _INT8_GRAPH,
        Variant("exhaustive", {"migraphx_exhaustive_tune": "1"}),
        Variant("fp16, exhaustive", {"migraphx_fp16_enable": "1", "migraphx_exhaustive_tune": "1"}, lossy=True),
    ),
)

_CUDA_WHEEL = '"onnxruntime-gpu[cuda,cudnn]"'
CUDA = Provider(
    "cuda",
    "CUDAExecutionProvider",
    drives=("nvidia/gpu",),
    platforms=_NOT_MACOS,
    install=_swap_in(_CUDA_WHEEL),
    plugin="onnxruntime_ep_cuda",
    libraries_fix=f"pip install {_CUDA_WHEEL}",
    device_key="device_id",
    device_value=_ordinal("cuda"),
    defaults={"use_tf32": "0"},  # on by default, and it rounds float32 to a 10-bit mantissa
    lowers={"use_tf32=1": "tf32"},
    memory_key="gpu_mem_limit",
    memory_note="CUDA's memory limit caps ONNX Runtime's arena, not the CUDA context or its libraries.",
    graph_key="enable_cuda_graph",
    prepare=cuda.preload_libraries,
    variants=(
        Variant("fp16, CUDA graph", {"enable_cuda_graph": "1"}, graph=_FP16, lossy=True),
        Variant("CUDA graph", {"enable_cuda_graph": "1"}),
        _FP16_GRAPH,
        Variant("fp16, NHWC, CUDA graph", {"prefer_nhwc": "1", "enable_cuda_graph": "1"}, graph=_FP16, lossy=True),
        Variant("fp16, NHWC", {"prefer_nhwc": "1"}, graph=_FP16, lossy=True),
        Variant("tf32, CUDA graph", {"use_tf32": "1", "enable_cuda_graph": "1"}, lossy=True),
        Variant("tf32", {"use_tf32": "1"}, lossy=True),
        Variant("NHWC", {"prefer_nhwc": "1"}),
        Variant("heuristic cuDNN search", {"cudnn_conv_algo_search": "HEURISTIC"}),
        Variant("small arena", {"arena_extend_strategy": "kSameAsRequested", "cudnn_conv_use_max_workspace": "0"}),
    ),
)

DIRECTML = Provider(
    "directml",
    "DmlExecutionProvider",
    drives=_ANY_GPU,
    platforms=("win32",),
    install=_swap_in("onnxruntime-directml"),
    device_key="device_id",
    device_value=_ordinal("dxgi"),
    booleans=_WORDS,
    boolean_keys="disable_metacommands",
    known_keys=frozenset({"device_id", "performance_preference", "device_filter", "disable_metacommands"}),
    one_at_a_time=True,
    adjust=directml.adjust,
    variants=(_FP16_GRAPH, Variant("no metacommands", {"disable_metacommands": "True"})),
)

TENSORRT_RTX = Provider(
    "tensorrt-rtx",
    "NvTensorRTRTXExecutionProvider",
    drives=("nvidia/gpu",),
    platforms=_NOT_MACOS,
    install="pip install onnxruntime-ep-nv-tensorrt-rtx",
    plugin="onnxruntime_ep_nv_tensorrt_rtx",
    plugin_package="onnxruntime-ep-nv-tensorrt-rtx",
    libraries_fix="install the CUDA 13 runtime, which the plugin does not bundle",
    device_key="device_id",
    device_value=_ordinal("cuda"),
    defaults={"enable_cuda_graph": "0"},  # on by default, and wrong once shapes or buffers change
    lowers={"gpu": "tf32"},
    memory_key="nv_max_workspace_size",
    memory_note="TensorRT RTX's memory limit caps its workspace, not its weights or activations.",
    shape_keys="nv_profile_{}_shapes",
    cache_options={"nv_runtime_cache_path": "{}"},
    caches_as_context=True,
    graph_key="enable_cuda_graph",
    variants=(_FP16_GRAPH, Variant("fp16, CUDA graph", {"enable_cuda_graph": "1"}, graph=_FP16, lossy=True)),
)

_TENSORRT_TABLE = "trt_int8_calibration_table_name"
_TENSORRT_FP16 = {"trt_fp16_enable": "True"}
_TENSORRT_INT8 = {**_TENSORRT_FP16, "trt_int8_enable": "True"}
TENSORRT = Provider(
    "tensorrt",
    "TensorrtExecutionProvider",
    drives=("nvidia/gpu",),
    platforms=_NOT_MACOS,
    install=_swap_in(_CUDA_WHEEL) + "  # and install TensorRT 10",
    libraries_fix=f"pip install {_CUDA_WHEEL}  # and install TensorRT 10, with its lib folder on the library path",
    automatic=(),  # it compiles for minutes, and CUDA is there whenever it is
    device_key="device_id",
    device_value=_ordinal("cuda"),
    booleans=_WORDS,
    boolean_keys=r"trt_(.*_enable|dump_.*|force_.*|.*_fallback|.*_compatible|int8_use_native_.*|detailed_build_log)",
    file_keys=(_TENSORRT_TABLE,),
    lowers={"gpu": "tf32", **{f"trt_{precision}_enable=True": precision for precision in ("fp16", "bf16", "int8")}},
    memory_key="trt_max_workspace_size",
    memory_note="TensorRT's memory limit caps its workspace, not its weights or activations.",
    shape_keys="trt_profile_{}_shapes",
    cache_options={
        "trt_engine_cache_enable": "True",
        "trt_engine_cache_path": "{}",
        "trt_timing_cache_enable": "True",
        "trt_timing_cache_path": "{}",
    },
    behind="cuda",
    graph_key="trt_cuda_graph_enable",
    keeps_one_graph=True,
    prepare=cuda.preload_libraries,
    variants=(
        Variant("fp16", _TENSORRT_FP16, lossy=True),
        Variant("fp16, CUDA graph", {**_TENSORRT_FP16, "trt_cuda_graph_enable": "True"}, lossy=True),
        Variant("fp16, fp32 layer norm", {**_TENSORRT_FP16, "trt_layer_norm_fp32_fallback": "True"}, lossy=True),
        Variant("fp16 model", _TENSORRT_FP16, graph=_FP16, lossy=True),
        Variant("bf16", {"trt_bf16_enable": "True"}, lossy=True),
        Variant("int8", _TENSORRT_INT8, graph={**_INT8, "products_only": True}, lossy=True),
        Variant("int8 from the table", _TENSORRT_INT8, lossy=True, needs_option=_TENSORRT_TABLE),
        Variant("fp16, longest build", {**_TENSORRT_FP16, "trt_builder_optimization_level": "5"}, lossy=True),
    ),
)

_XINT8 = {"name": "qdq", "signed": False, "power_of_two": True}
VITISAI = Provider(
    "vitisai",
    "VitisAIExecutionProvider",
    drives=("amd/npu",),
    platforms=_NOT_MACOS,
    install="install AMD's Ryzen AI Software, then install hotlap in the environment that it creates",
    libraries_fix="activate the environment that AMD's Ryzen AI installer created",
    file_keys=("config_file", "xclbin"),
    opset=17,
    use_cache=vitisai.use_cache,
    adjust=vitisai.adjust,
    prepare=vitisai.add_dll_folders,
    cannot_reach=vitisai.cannot_reach,
    variants=(
        Variant("int8", graph=_XINT8, lossy=True),
        Variant("int8, exact scales", graph=_INT8, lossy=True, not_on=PHOENIX),
        Variant("int8, opt_level 3", {"opt_level": "3"}, graph=_XINT8, lossy=True),
    ),
)

_BURST = {"htp_performance_mode": "burst"}
QNN = Provider(
    "qnn",
    "QNNExecutionProvider",
    drives=("qualcomm/npu", "qualcomm/igpu", "*/cpu"),
    platforms=_NOT_MACOS,
    install="pip install onnxruntime-qnn",
    plugin="onnxruntime_qnn",
    plugin_package="onnxruntime-qnn",
    automatic=(),
    cpu_note="QNN is simulating its NPU on the CPU: neither the speed nor the rounding is the NPU's.",
    device_key="backend_type",
    device_value=lambda chip: "gpu" if chip.kind == "igpu" else "htp",
    lowers={"backend_type=htp": "fp16"},
    caches_as_context=True,
    adjust=qnn.adjust,
    variants=(
        Variant("burst", _BURST, kinds=("npu",)),
        Variant("int8, burst", _BURST, graph={"name": "qdq", "signed": False}, lossy=True, kinds=("npu",)),
        Variant("burst, longest build", {**_BURST, "htp_graph_finalization_optimization_mode": "3"}, kinds=("npu",)),
        Variant("fp16", graph=_FP16, lossy=True, kinds=("igpu",)),
    ),
)

_INTEL_CHIPS = ("intel/gpu", "intel/igpu", "intel/npu", "*/cpu")
_INTEL_VARIANTS = (Variant("fp16", {"precision": "FP16"}, lossy=True, kinds=("gpu", "igpu")), _INT8_GRAPH)
OPENVINO = Provider(
    "openvino",
    "OpenVINOExecutionProvider",
    drives=_INTEL_CHIPS,
    platforms=_NOT_MACOS,
    install="pip install onnxruntime-ep-openvino",
    plugin="onnxruntime_ep_openvino",
    plugin_package="onnxruntime-ep-openvino",
    libraries_fix=intel.DRIVER_FIX,
    device_key="device_type",
    device_value=intel.device_name,
    use_cache=intel.use_cache,
    adjust=intel.adjust_provider,
    variants=_INTEL_VARIANTS,
)

OPENVINO_NATIVE = Provider(
    "openvino-native",
    "OpenVINO",
    drives=_INTEL_CHIPS,
    backend="openvino",
    install="pip install openvino",
    libraries_fix=intel.DRIVER_FIX,
    device_key="device_type",
    device_value=intel.device_name,
    use_cache=intel.use_cache,
    adjust=intel.adjust,
    variants=_INTEL_VARIANTS,
)

WEBGPU = Provider(
    "webgpu",
    "WebGpuExecutionProvider",
    drives=(*_ANY_GPU, "*/cpu"),
    install="pip install onnxruntime-ep-webgpu",
    plugin="onnxruntime_ep_webgpu",
    plugin_package="onnxruntime-ep-webgpu",
    libraries_fix=webgpu.VULKAN_FIX,
    cpu_note="WebGPU is running on a software adapter, not on a GPU.",
    device_key="powerPreference",
    device_value=lambda chip: "low-power" if chip.kind == "igpu" else "high-performance",
    graph_key="enableGraphCapture",
    buffer_device="webgpu",
    adjust=webgpu.adjust,
    cannot_reach=webgpu.cannot_reach,
    variants=(
        Variant("graph capture", {"enableGraphCapture": "1"}, kinds=KINDS),
        _FP16_GRAPH,
        Variant("fp16, graph capture", {"enableGraphCapture": "1"}, graph=_FP16, lossy=True),
        Variant("NCHW", {"preferredLayout": "NCHW"}, kinds=KINDS),
        Variant("int64 on the GPU", {"enableInt64": "1"}),
    ),
)

CPU = Provider(
    "cpu",
    CPU_PROVIDER,
    drives=("*/cpu",),
    install="pip install --force-reinstall onnxruntime",
    automatic=("cpu",),
    known_keys=frozenset(),
)

PROVIDERS = (
    COREML,
    MIGRAPHX,
    CUDA,
    DIRECTML,
    TENSORRT_RTX,
    TENSORRT,
    VITISAI,
    QNN,
    OPENVINO,
    OPENVINO_NATIVE,
    WEBGPU,
    CPU,
)

_ALIASES = {"dml": DIRECTML, "trt": TENSORRT, "rocm": MIGRAPHX}
# Providers outside the table that are known not to run on the CPU.
_OTHER_ACCELERATORS = {"ROCMExecutionProvider": "gpu", "CANNExecutionProvider": "npu", "RknpuExecutionProvider": "npu"}


def known_provider(name: str) -> Provider | None:
    """A row by its short name or ONNX Runtime's, in any case."""
    wanted = name.lower()
    named = (provider for provider in PROVIDERS if wanted in (provider.name, provider.ort_name.lower()))
    return next(named, _ALIASES.get(wanted))


def provider_named(name: str) -> Provider:
    """A row from the table, or one that hands any other name to ONNX Runtime as it is."""
    return known_provider(name) or Provider(name, name, drives=(f"*/{_OTHER_ACCELERATORS.get(name, 'cpu')}",))
