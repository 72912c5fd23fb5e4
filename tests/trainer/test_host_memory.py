"""What the host holds while a model is quantized or offloaded, and while it encodes a prompt for a GPU."""

import shutil

import pytest
import torch
from safetensors.torch import load, save_file

from tests.support.full_sizes import FULL_SIZES, full_size_configs
from tests.support.memory import share_left_in_files
from tests.support.models import LLM_FAMILIES, TEXT_TOKENS
from tests.support.problems import problem_of
from tests.support.single_files import write_single_file
from tests.support.steps import prepare_run
from tests.support.stock import stock_pipeline
from tunerd_proto.internal.job_pb2 import Encode
from tunerd_trainer.core.choices import pinned_bytes
from tunerd_trainer.data.cache import read_entry
from tunerd_trainer.engine.setup import set_up
from tunerd_trainer.engine.state import TrainState
from tunerd_trainer.engine.step import optimizer_step
from tunerd_trainer.handshake.check import check_rules
from tunerd_trainer.hardware.machine import describe_machine
from tunerd_trainer.hardware.placement import HOST
from tunerd_trainer.models.family_facts import T5
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.offloading import PinnedMemory
from tunerd_trainer.models.quantization import quantizable_layers
from tunerd_trainer.run.stages import encode


def fp8_file(models, folder):
    """With its text encoders, and its norms left in fp32, as ComfyUI's checkpoints are."""
    path = write_single_file("sd3", stock_pipeline(models["sd3"]), folder / "fp8.safetensors")
    tensors = load(path.read_bytes())
    save_file({name: each.to(torch.float8_e4m3fn) if each.ndim == 2 else each for name, each in tensors.items()}, path)
    return f"model.path={path}", f"model.pipeline={models['sd3']}"


def assert_mapped_as_loaded(model, dtype):
    for part in (model.layout.family.denoiser, *model.layout.family.text_encoders):
        mapped, loaded = model.load_mapped(part, dtype), model.load(part, dtype, HOST)

        ours = dict(mapped.named_buffers()) | mapped.state_dict()
        ours |= {f"{name}.weight": mapped.get_submodule(name).weight for name in quantizable_layers(mapped)}
        torch.testing.assert_close(ours, dict(loaded.named_buffers()) | loaded.state_dict(), rtol=0, atol=0)
        assert not any(weight.requires_grad for weight in mapped.parameters())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.full_unless(family=["flux", "ddpm"])
def test_a_mapped_part_has_the_weights_of_one_that_was_cast_as_it_was_loaded(family, dtype, make_spec, tmp_path):
    assert_mapped_as_loaded(prepare_run(make_spec(family=family), tmp_path).model, dtype)


def test_so_has_each_part_of_an_fp8_file(models, make_spec, tmp_path):
    assert_mapped_as_loaded(prepare_run(make_spec(*fp8_file(models, tmp_path)), tmp_path / "run").model, torch.float16)


@pytest.mark.parametrize("names", [["shared"], ["encoder.embed_tokens"], ["shared", "encoder.embed_tokens"]], ids=str)
def test_a_t5s_tied_embedding_may_be_stored_under_either_name(names, models, make_spec, tmp_path):
    settings, path = fp8_file(models, tmp_path), tmp_path / "fp8.safetensors"
    embedding = (tensors := load(path.read_bytes())).pop(f"{T5}shared.weight")
    save_file(tensors | {f"{T5}{name}.weight": embedding.clone() for name in names}, path)

    model = prepare_run(make_spec(*settings), tmp_path / "run").model

    for t5 in (model.load_mapped("text_encoder_3", torch.float32), model.load("text_encoder_3", torch.float32, HOST)):
        assert torch.equal(t5.encoder.embed_tokens.weight, embedding.float())


@pytest.mark.parametrize("stored", ["bf16 shards", "an fp8 file", "fp32 and fp16"])
def test_a_load_that_casts_copies_none_of_the_layers_to_be_packed(stored, models, make_spec, tmp_path):
    settings = fp8_file(models, tmp_path) if "fp8" in stored else ()
    model = prepare_run(make_spec(*settings, family="flux" if "bf16" in stored else "sd3"), tmp_path / "run").model

    for part, dtype in (("transformer", torch.float16), (model.layout.family.text_encoders[-1], torch.float32)):
        assert share_left_in_files(model.load_mapped(part, dtype)) > 0.95  # The converter reorders one of SD3's.
        assert share_left_in_files(model.load(part, dtype, HOST)) == 0


@pytest.mark.parametrize("family", LLM_FAMILIES)
@pytest.mark.full_unless(family=["qwen-image"])
def test_a_language_model_stays_in_its_files_until_it_is_packed(family, make_spec, tmp_path):
    model = prepare_run(make_spec(family=family), tmp_path).model

    assert share_left_in_files(model.load_mapped("text_encoder", torch.bfloat16)) == 1


@pytest.mark.parametrize("fault", ["missing", "size mismatch"])
def test_a_mapped_t5_with_a_damaged_weight_is_refused(fault, models, make_spec, tmp_path):
    folder = shutil.copytree(models["flux"], tmp_path / "model")
    model = prepare_run(make_spec(f"model.path={folder}", family="flux"), tmp_path / "run").model
    shard = max((folder / "text_encoder_2").glob("*.safetensors"))
    name, weight = (tensors := load(shard.read_bytes())).popitem()
    save_file(tensors if fault == "missing" else tensors | {name: weight[1:]}, shard)

    problem = problem_of(model.load_mapped, "text_encoder_2", torch.float32)

    assert problem.code == "MODEL_DAMAGED"
    assert fault in problem.reason
    assert name in problem.reason


@pytest.mark.parametrize("method", ["lora", "dora", "bitfit"])
def test_a_quantized_run_from_an_fp8_file_takes_the_step_of_a_model_cast_first(method, models, make_spec, tmp_path):
    settings = (*fp8_file(models, tmp_path), "precision=fp16", "model.quantization=int8-quanto", f"method={method}")
    prepared = prepare_run(make_spec(*settings), tmp_path / "run")
    model, spec, placement = prepared.model, prepared.spec, prepared.placement
    cast_first = set_up(model.load, spec, placement, model)

    ours, theirs = (
        optimizer_step(state, prepared.batch(), 1e-3)
        for state in (prepared.load_state(), TrainState(cast_first, model.family.denoise, spec, placement))
    )

    assert ours == theirs
    assert ours.gradient_norm > 0


@pytest.mark.parametrize("family", ["flux", "flux2", "sd3", "sdxl"])
def test_offloading_pins_little_more_than_the_weights(family, models, make_spec, tmp_path):
    folder = full_size_configs(family, models[family], tmp_path / "model")
    model = BaseModel(check_rules(make_spec(f"model.path={folder}", family=family), describe_machine()).recipe)
    denoiser = model.skeleton(next(iter(FULL_SIZES[family])))
    sizes = [2 * denoiser.get_submodule(name).weight.numel() for name in quantizable_layers(denoiser)]
    memory = PinnedMemory()

    with torch.device("meta"):
        pieces = [memory.allocate(size, pinned=False) for size in sizes]

    slabs = {id(piece.untyped_storage()): piece.untyped_storage().nbytes() for piece in pieces}.values()
    print(f"{family}: {sum(sizes) / 2**30:.1f} GiB of weights in {sum(slabs) / 2**30:.1f} GiB")
    assert {size.bit_count() for size in slabs} == {1}  # So torch rounds none of them up.
    assert sum(sizes) <= sum(slabs) <= pinned_bytes(sum(sizes)) < 1.1 * sum(sizes) + 1.01 * 2**30


def test_offloaded_weights_do_not_overlap():
    torch.manual_seed(0)
    weights = [torch.randn(rows, 7).to(torch.bfloat16) for rows in (90, 3, 300, 5, 1, 40, 700, 9)]

    copies = list(map(PinnedMemory().copy_of, weights))

    assert all(map(torch.equal, copies, weights))


def test_the_host_encodes_a_gpu_runs_prompt_in_fp32_and_apart_from_a_cpu_runs_captions(models, make_spec, tmp_path):
    own = prepare_run(make_spec("precision=fp16", "model.text_quantization=int4-quanto", family="flux"), tmp_path)
    of_a_gpu = own.changed(recipe={"spec": {"device": "cuda"}})

    encode(of_a_gpu.job, Encode(prompts=["a blue fox"]), own.reporter)

    exact, _, _ = stock_pipeline(models["flux"]).encode_prompt("a blue fox", max_sequence_length=TEXT_TOKENS)
    encoded = read_entry(of_a_gpu.cache.prompt("a blue fox"))["prompt_embeds"]
    torch.testing.assert_close(encoded, exact.half(), rtol=1e-3, atol=1e-5)
    assert not own.cache.text("a blue fox").exists()
