"""The NCCL push as far as it goes without a GPU.

A library that only records its calls is compiled against NVIDIA's own nccl.h, which fixes their signatures
and constants, and vLLM's own classes read our requests. No test moves data between GPUs.
"""

import base64
import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

from megatron_opdv.errors import RunError
from tests.rollout.real_server import SERVER_ENVIRONMENT, VLLM, needs_vllm
from tests.rollout.vllm.clients import assert_draws, connect

HEADERS = Path(sysconfig.get_path("purelib"), "nvidia")
RECORDER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <nccl.h>
#define NOTE(...) do { FILE *f = fopen(getenv("CALLS"), "a"); fprintf(f, __VA_ARGS__); fclose(f); } while (0)
#define HANDLE ((ncclComm_t)0x123456789abc)
const char *ncclGetErrorString(ncclResult_t r) { return "scripted"; }
ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    for (int i = 0; i < NCCL_UNIQUE_ID_BYTES; i++) id->internal[i] = 2 * i;
    return ncclSuccess;
}
ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
    NOTE("join %d of %d, id ends in %d\n", rank, size, (unsigned char)id.internal[127]);
    *comm = HANDLE;
    return getenv("REFUSE") ? ncclInvalidUsage : ncclSuccess;
}
ncclResult_t ncclAllReduce(const void *in, void *out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
    NOTE("sum of %zu\n", count);
    return comm == HANDLE && type == ncclFloat32 && op == ncclSum ? ncclSuccess : ncclInvalidArgument;
}
ncclResult_t ncclBroadcast(const void *in, void *out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
    if (getenv("HANG")) for (;;) sleep(60);
    NOTE("%s from %d: ", type == ncclFloat32 ? "float32" : type == ncclBfloat16 ? "bfloat16" : "?", root);
    for (size_t i = 0; i < count * (type == ncclFloat32 ? 4 : 2); i++) NOTE("%02x", ((unsigned char *)in)[i]);
    NOTE("\n");
    return comm == HANDLE && in == out ? ncclSuccess : ncclInvalidArgument;
}
ncclResult_t ncclCommAbort(ncclComm_t comm) { NOTE("abort %d\n", comm == HANDLE); return ncclSuccess; }
"""
WEIGHTS = [("a", torch.tensor([[1.0, 2.0], [3.0, 4.0]]).T), ("b", torch.tensor([1.0], dtype=torch.bfloat16))]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """Compile RECORDER, and return the path of the library."""
    headers = [*HEADERS.rglob("nccl.h"), *HEADERS.rglob("cuda_runtime.h")]
    if len(headers) < 2 or not shutil.which("g++") or torch.cuda.is_available():
        pytest.skip("needs g++, the headers in torch's NVIDIA wheels, and no GPU")
    folder = tmp_path_factory.mktemp("nccl")
    # All that nccl.h wants from CUDA is a few type names.
    (folder / "cuda_runtime.h").write_text("typedef struct CUstream_st *cudaStream_t;\n")
    for name in ("cuda_fp16.h", "cuda_bf16.h", "cuda_fp8.h"):
        (folder / name).touch()
    command = [
        "g++",
        "-shared",
        "-fPIC",
        "-xc++",
        "-",
        f"-I{folder}",
        f"-I{headers[0].parent}",
        "-o",
        folder / "lib.so",
    ]
    subprocess.run(command, input=RECORDER, text=True, check=True)
    return folder / "lib.so"


@pytest.fixture
def calls(library, tmp_path, monkeypatch):
    """Load the recorder in place of NCCL. Return a function that lists the calls that it has had."""
    monkeypatch.setenv("VLLM_NCCL_SO_PATH", str(library))
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    return lambda: (tmp_path / "calls").read_text().splitlines()


def test_the_calls_and_requests_of_a_push(fake_server, calls, tmp_path):
    servers = fake_server(), fake_server()
    engine = connect(*servers, folder=tmp_path, push="nccl", bucket_mb=16 / 2**20)
    for version in range(2):
        engine.update_weights(iter(WEIGHTS), version)
    assert_draws(engine, servers[0], count=2)
    engine.close()
    sent = ["float32 from 0: 0000803f000040400000004000008040", "bfloat16 from 0: 803f"]
    assert calls() == ["join 0 of 5, id ends in 254", "sum of 1", *sent, *sent, "abort 1"]
    for server, offset in zip(servers, (1, 3), strict=True):
        # One without the other fails, after which a tensor-parallel server's replies are out of step.
        pairs = [path for path, _ in server.calls if path.endswith("_weight_update")]
        assert pairs == ["/start_weight_update", "/finish_weight_update"] * 2
        (body,) = server.bodies("/init_weight_transfer_engine")
        assert base64.b64decode(body["init_info"].pop("nccl_unique_id_b64")) == bytes(range(0, 256, 2))
        assert body["init_info"] == {"rank_offset": offset, "world_size": 5, "packed": False}
        assert [body["update_info"] for body in server.bodies("/update_weights")] == 2 * [
            {"names": ["a"], "dtype_names": ["float32"], "shapes": [[2, 2]]},
            {"names": ["b"], "dtype_names": ["bfloat16"], "shapes": [[1]]},
        ]


def test_a_restarted_server_brings_a_new_group(fake_server, calls, tmp_path):
    servers = fake_server(), fake_server()
    engine = connect(*servers, folder=tmp_path, push="nccl")
    engine.update_weights(iter(WEIGHTS), 0)
    servers[1].stop(for_seconds=0.2)
    engine.update_weights(iter(WEIGHTS), 1)
    assert [line.split()[0] for line in calls()][4:7] == ["abort", "join", "sum"]
    assert [len(server.bodies("/init_weight_transfer_engine")) for server in servers] == [2, 2]


def test_a_transfer_that_hangs_is_aborted(fake_server, calls, tmp_path, monkeypatch):
    server = fake_server()
    monkeypatch.setenv("HANG", "1")
    with pytest.raises(RunError, match="NCCL did not finish /update_weights"):
        connect(server, folder=tmp_path, push="nccl", timeout=2).update_weights(iter(WEIGHTS), 0)
    assert calls()[2:] == ["abort 1"]
    assert server.stamp == "opdv-loading"
    monkeypatch.delenv("HANG")
    connect(server, folder=tmp_path, push="nccl").update_weights(iter(WEIGHTS), 0)
    assert len(server.bodies("/finish_weight_update")) == len(server.bodies("/start_weight_update")) == 2


def test_only_auto_falls_back_to_the_disk(fake_server, calls, tmp_path, monkeypatch, caplog):
    server = fake_server()
    monkeypatch.setenv("REFUSE", "1")
    with pytest.raises(RunError, match=r"ncclCommInitRank failed: scripted.*--weight-push disk"):
        connect(server, folder=tmp_path, push="nccl").update_weights(iter(WEIGHTS), 0)
    engine = connect(server, folder=tmp_path)
    engine._uses_nccl = True  # as check() sets it on a GPU
    engine.update_weights(iter(WEIGHTS), 0)
    assert "NCCL failed" in caplog.text
    assert set(server.files[0]) == {"a", "b"}


@needs_vllm
@pytest.mark.slow
def test_vllm_reads_our_requests(fake_server, calls, tmp_path):
    server = fake_server()
    connect(server, folder=tmp_path, push="nccl").update_weights(iter(WEIGHTS), 0)
    script = """
import json, sys
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine as Engine
from vllm.entrypoints.rl.online.api_router import router
bodies = dict(json.load(sys.stdin))
init = Engine.init_info_cls(**bodies["/init_weight_transfer_engine"]["init_info"])
update = Engine.update_info_cls(**bodies["/update_weights"]["update_info"])
elsewhere = sorted(set(bodies) - {route.path for route in router.routes})
print(json.dumps([len(init.nccl_unique_id_bytes), update.names, elsewhere]))
"""
    output = subprocess.check_output(
        [VLLM / "bin/python", "-c", script],
        input=json.dumps(server.calls),
        text=True,
        env=os.environ | SERVER_ENVIRONMENT,
    )
    caches = ["/reset_encoder_cache", "/reset_mm_cache", "/reset_prefix_cache"]
    assert json.loads(output.splitlines()[-1]) == [128, ["a", "b"], caches]
