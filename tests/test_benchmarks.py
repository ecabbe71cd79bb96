import pytest

pytest.importorskip("gguf")

from benchmarks.llama_server import missing_instructions

AVX2_CPU = {"avx2": True, "fma3": True, "f16c": True, "avx512_f": False}
AVX512_CPU = AVX2_CPU | {"avx512_f": True, "avx512_bf16": True}
AVX2_BUILD = "SSE3 = 1 | AVX = 1 | AVX2 = 1 | F16C = 1 | FMA = 1"


@pytest.mark.parametrize(
    ("features", "cpu", "missing"),
    [
        (AVX2_BUILD, AVX2_CPU, []),
        (AVX2_BUILD, AVX512_CPU, ["AVX512", "AVX512_BF16"]),
        (f"{AVX2_BUILD} | AVX512 = 0 | AVX512_BF16 = 1", AVX512_CPU, ["AVX512"]),
        ("SSE3 = 1 | SSSE3 = 1", AVX2_CPU, ["AVX2", "FMA", "F16C"]),
    ],
)
def test_a_llama_cpp_that_lacks_the_cpus_instructions_is_found_out(features, cpu, missing):
    log = f"build: 1\nsystem_info: n_threads = 1 / 2 | CPU : {features} | OPENMP = 1 |\nloading: AVX2 = 1\n"
    assert missing_instructions(log, cpu) == missing
