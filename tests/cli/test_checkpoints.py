import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig
from typer.testing import CliRunner

import checkpace
from checkpace._cli.main import app
from tests.support.training import flip, folder_of, frozen, new_state, shard_of, train


def run(*arguments):
    return CliRunner().invoke(app, ["checkpoints", *map(str, arguments)])


def said(result):
    return " ".join(result.output.split())


@pytest.fixture
def models(tmp_path):
    """Return the model at the steps 1 and 2, which are saved in tmp_path/run."""
    state, found = new_state(), {}
    with checkpace.Store(tmp_path / "run") as store:
        for step in (1, 2):
            store.save(step, train(state, 1))
            found[step] = frozen(state["model"])
    return found


def test_the_list(models, tmp_path):
    result = run(tmp_path / "run")
    assert result.exit_code == 0
    lines = result.stdout.splitlines()
    assert lines[0].startswith("A restore would take step 2. Only sizes were checked;")
    assert lines[-3].split() == ["Step", "Saved", "(UTC)", "Size", "Ranks", "Status", "Folder"]
    assert lines[-1].split()[-3:] == ["1", "complete", folder_of(tmp_path / "run", 2).name]
    document = json.loads(run(tmp_path / "run", "--json", "--verify").stdout)
    size = sum(file.stat().st_size for file in folder_of(tmp_path / "run", 2).iterdir())
    newest = document["checkpoints"][-1]
    assert (newest["step"], newest["bytes"], newest["status"]) == (2, size, "verified")
    assert newest["parts"] == ["model", "optimizer", "scheduler"]


def test_damage_fails_the_check_and_moves_the_export(models, tmp_path):
    flip(shard_of(tmp_path / "run", 2))
    assert run(tmp_path / "run").exit_code == 0
    result = run(tmp_path / "run", "--verify")
    assert result.exit_code == 1
    assert "A restore would take step 1. Damaged: 1 of 2 checkpoints." in result.stdout
    assert "checkpoint_damaged: Step 2: rank-00000-000.safetensors does not" in said(result)
    result = run(tmp_path / "run", "--export", out := tmp_path / "model.safetensors")
    assert (result.exit_code, frozen(load_file(out))) == (1, models[1])
    assert "Exported model at step 1" in result.stdout
    assert run(tmp_path / "run", "--export", out, "--step", 2).exit_code == 2
    assert frozen(load_file(out)) == models[1]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.safetensors", "run"]


@pytest.mark.parametrize("step", [1, 2])
def test_exporting_a_step(models, tmp_path, step):
    made = checkpace.checkpoints(tmp_path / "run", step=step, export=tmp_path / "out").exported
    assert frozen(load_file(tmp_path / "out")) == models[step]
    assert (made.step, made.bytes) == (step, (tmp_path / "out").stat().st_size)


SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 99}


@pytest.mark.parametrize("config", [GPT2Config(**SHAPE), LlamaConfig(**SHAPE, dtype="bfloat16")])
def test_transformers_loads_the_export(tmp_path, config):
    model = AutoModelForCausalLM.from_config(config).eval()
    with checkpace.Store(tmp_path / "run") as store:
        store.save(5, {"net": torch.compile(model, backend="eager"), "epoch": 1})
    config.save_pretrained(tmp_path / "out")
    assert run(tmp_path / "run", "--export", tmp_path / "out/model.safetensors").exit_code == 0
    loaded, info = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values())
    tokens = torch.arange(9)[None]
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    tied = loaded.lm_head.weight is loaded.get_input_embeddings().weight
    assert tied == config.tie_word_embeddings


def test_choosing_among_models(tmp_path):
    state = {"gan": [nn.Linear(1, 2), nn.Linear(2, 3)], "ema": nn.Linear(3, 4).state_dict()}
    state["gan"][1].register_buffer("sparse", torch.eye(2).to_sparse())
    with checkpace.Store(tmp_path / "run") as store:
        store.save(1, state)
    export = [tmp_path / "run", "--export", tmp_path / "out"]
    assert "Choose from gan.0, gan.1 and ema with --part" in said(run(*export))
    assert run(*export, "--part", "ema").exit_code == 0
    assert frozen(load_file(tmp_path / "out")) == frozen(dict(state["ema"]))
    assert "so the file lacks sparse" in said(run(*export, "--part", "gan.1"))


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["nowhere"], "there is no such folder"),
        (["run", "--step", "9"], "no checkpoint of step 9. It has: 2 and 1."),
        (["run", "--part", "model"], "Give --export FILE too"),
        (["run", "--export", "run"], "is not a file"),
        (["run", "--export", "no/such/file"], "not in a local folder that exists"),
        (["run", "--export", "s3://bucket/file"], "not in a local folder that exists"),
        (["run", "--export", "manifest.json"], "a name that checkpoints use"),
        ([".", "--export", "out"], "no checkpoint that can be exported"),
    ],
)
def test_bad_usage(models, tmp_path, monkeypatch, arguments, problem):
    monkeypatch.chdir(tmp_path)
    result = run(*arguments)
    assert result.exit_code == 2
    assert problem in said(result)


def test_the_folder_above_gets_a_hint(models, tmp_path):
    result = run(tmp_path)
    assert "holds no checkpoint" in said(result)
    assert "holds the folders run, which" in said(result)


@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        ("app(['checkpoints', 'run', '--verify'])", 0, "verified"),
        ("app(['checkpoints', 'run', '--export', 'out'])", 2, "pip install 'checkpace[torch]'"),
        ("app(['checkpoints', 's3://bucket'])", 2, "pip install 'checkpace[cloud]'"),
        ("checkpace.Store", 1, "pip install 'checkpace[torch]'"),
    ],
)
def test_without_the_extras(models, tmp_path, code, status, words):
    setup = "import sys; sys.modules.update(torch=None, obstore=None); import checkpace; "
    setup += "from checkpace._cli.main import app; "
    done = subprocess.run(
        [sys.executable, "-c", setup + code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == status
    assert words in done.stdout + done.stderr
