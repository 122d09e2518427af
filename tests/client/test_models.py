"""Real ranks' checkpoints, stored, and downloaded as one plain file or for `from_pretrained`."""

import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, load_model

from tests.components.test_examples import read
from tests.support import checkpoint_code
from tests.support.api import problem
from tests.support.checkpoint_code import python
from tests.support.ranks import run_ranks
from tests.support.training_code import job
from trainshed_client.errors import NotFound
from trainshed_service import layout
from trainshed_service.store.checkpoints import StoredCheckpoint

TOKENS = torch.tensor([[1, 5, 3, 2]])


def store(api, saved):
    """A job that has this checkpoint."""
    started, files = api.start(), [file for part in saved.parts for file in part.files]
    folder = layout.checkpoint(started.id, saved.iteration, 0, 0)
    for file in files:
        api.storage.take(saved.folder / file.name, layout.checkpoint_file(started.id, folder, file))
    checkpoint = StoredCheckpoint(saved.iteration, 0, 0, folder, files, [0], False, {}, 0)
    api.store.checkpoints.add(started.id, checkpoint, 2, None)
    started.finish()
    return started


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    config = job(python("frozen_body"), iterations=1, sharding="fsdp")
    return run_ranks(config, tmp_path_factory.mktemp("ranks"), 2).finished().checkpoints[-1]


@pytest.mark.parametrize("is_folder", [True, False])
def test_shards_download_as_one_plain_model(api, client, sharded, is_folder, monkeypatch):
    stored = store(api, sharded)
    if not is_folder:
        monkeypatch.setattr(api.storage, "local_path", lambda _: None)
    file = client.download_model(stored.id, "model.safetensors")
    torch.manual_seed(0)
    expected, model = checkpoint_code.frozen_body(), checkpoint_code.frozen_body()
    load_model(model, file, strict=True)
    torch.testing.assert_close(model[0].state_dict(), expected[0].state_dict(), rtol=0, atol=0)
    part = api.http.get(f"{stored.path}/model", headers={"Range": "bytes=100-70000"})
    assert (part.status_code, part.content) == (206, file.read_bytes()[100:70001])
    with pytest.raises(NotFound, match="no model of transformers or PEFT"):
        client.download_pretrained(stored.id, "folder")


@pytest.mark.parametrize("text", [b"{", b"{}"])
def test_a_damaged_index_is_told_and_gives_no_wrong_model(api, sharded, text):
    stored = store(api, sharded)
    folder = api.store.checkpoints.find(stored.id, None).folder
    index = api.storage.local_path(f"{folder}/model.index-1.json")
    index.unlink()
    index.write_bytes(text)
    assert "damaged" in problem(api.http.get(f"{stored.path}/model"), 404)["detail"]


def test_a_sharded_meta_model_of_transformers_loads_with_from_pretrained(api, trainshed, tmp_path):
    from transformers import AutoModelForCausalLM

    config = job(python("llama", meta=True), python("sentences"), sharding="fsdp", loss=None)
    result = run_ranks(config, tmp_path, 2).finished()
    assert result.curve()[0] == pytest.approx(math.log(11), abs=0.1)
    stored = store(api, result.checkpoints[-1])
    assert trainshed("download", stored.id, "--format", "pretrained", "-o", "out").code == 0
    loaded, report = AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    torch.testing.assert_close(dict(loaded.named_parameters()), result.weights, rtol=0, atol=0)
    assert trainshed("download", stored.id, "a.csv", "--format", "pretrained").code != 0


def test_the_lora_example_learns_and_gives_its_adapter_alone(api, client, tmp_path, monkeypatch):
    from peft import PeftModel
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    base, letters = str(tmp_path / "base"), ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    GPT2Tokenizer({letter: n for n, letter in enumerate(letters)}, []).save_pretrained(base)
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    GPT2LMHeadModel(GPT2Config(vocab_size=len(letters), **sizes)).save_pretrained(base)
    config = read("lora") | {"epochs": 2}
    config["model"]["args"]["base"], config["data"]["args"] = base, {"base": base}
    result = run_ranks(config, tmp_path).finished()
    first, last = result.values("perplexity", "training_validation")
    assert last < first

    stored = store(api, result.checkpoints[-1])
    files = client.download_pretrained(stored.id, "out")
    assert sorted(Path("out").iterdir()) == files
    assert [file.name for file in files] == ["adapter_config.json", "adapter_model.safetensors"]
    assert all("lora_" in name for name in load_file(files[1]))
    monkeypatch.syspath_prepend(Path(config["code"]).parent)
    trained = __import__("adapter").model(8, base).eval()
    untrained = trained(TOKENS).logits
    load_model(trained, client.download_model(stored.id, "model.safetensors"), strict=True)
    logits = PeftModel.from_pretrained(GPT2LMHeadModel.from_pretrained(base), "out")(TOKENS).logits
    assert torch.equal(logits, trained(TOKENS).logits)
    assert not torch.equal(logits, untrained)
