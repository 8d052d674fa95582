"""An exported folder gives the trained model's outputs when the real libraries load it."""

import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM

import checkpace
from checkpace import InputError

pytestmark = pytest.mark.slow
TOKENS = torch.arange(9)[None]
SHAPE = {
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 32,
}
CONFIGS = {
    "tied": lambda: transformers.GPT2Config(**SHAPE),
    "bfloat16": lambda: transformers.LlamaConfig(**SHAPE, dtype="bfloat16"),
    "fused experts": lambda: transformers.MixtralConfig(**SHAPE, num_key_value_heads=2),
    "renamed head": lambda: transformers.GPTNeoXConfig(**SHAPE),
}


def trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def export(folder, model, name="out", **options):
    with checkpace.Store(folder / "run") as store:
        store.save(5, {"model": model})
    return checkpace.checkpoints(folder / "run", export=folder / name, **options)


def assert_same_logits(loaded, model):
    assert torch.equal(loaded.eval()(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_folder_is_what_save_pretrained_writes(tmp_path, name):
    model = trained(AutoModelForCausalLM.from_config(CONFIGS[name]()))
    model.generation_config.max_new_tokens = 7
    export(tmp_path, torch.compile(model, backend="eager"), "llm-1.5")
    loaded, info = AutoModelForCausalLM.from_pretrained(
        tmp_path / "llm-1.5", output_loading_info=True
    )
    assert not any(info.values())
    assert_same_logits(loaded, model)
    assert loaded.generation_config.max_new_tokens == 7
    model.save_pretrained(tmp_path / "theirs")
    ours, theirs = (load_file(tmp_path / n / "model.safetensors") for n in ("llm-1.5", "theirs"))
    assert ours.keys() == theirs.keys()


@pytest.mark.parametrize("name", ["fused experts", "renamed head"])
def test_a_file_beside_a_config_still_loads(tmp_path, name):
    model = trained(AutoModelForCausalLM.from_config(CONFIGS[name]()))
    model.config.save_pretrained(tmp_path / "out")
    export(tmp_path, model, "out/model.safetensors")
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), model)


@pytest.fixture
def base(tmp_path):
    AutoModelForCausalLM.from_config(transformers.LlamaConfig(**SHAPE)).save_pretrained(
        tmp_path / "base"
    )
    return lambda: AutoModelForCausalLM.from_pretrained(tmp_path / "base")


CAUSAL = {"task_type": "CAUSAL_LM"}
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(r=2, target_modules="all-linear", **CAUSAL),
    "dora and a head": lambda: peft.LoraConfig(r=2, use_dora=True, modules_to_save=["lm_head"]),
    "embeddings": lambda: peft.LoraConfig(r=2, target_modules=["embed_tokens"], **CAUSAL),
    "ia3": lambda: peft.IA3Config(**CAUSAL),
    "prompt": lambda: peft.PromptTuningConfig(num_virtual_tokens=2, **CAUSAL),
    "prefix": lambda: peft.PrefixTuningConfig(
        num_virtual_tokens=2, prefix_projection=True, encoder_hidden_size=4, **CAUSAL
    ),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_loads_on_its_base(tmp_path, base, name):
    model = trained(peft.get_peft_model(base(), ADAPTERS[name]()))
    export(tmp_path, model)
    assert not (tmp_path / "out/base").exists()
    assert_same_logits(peft.PeftModel.from_pretrained(base(), tmp_path / "out"), model)


def lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, **CAUSAL, **options))


def with_norms_trained(base):
    model = lora(base())
    model.base_model.model.model.norm.requires_grad_(True)
    return model


def with_more_tokens(base):
    model = base()
    model.resize_token_embeddings(40, mean_resizing=False)
    return lora(model)


def added(base):
    model = base()
    model.add_adapter(peft.LoraConfig(r=2, **CAUSAL))
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda base: lora(base()),
        lambda base: lora(AutoModelForCausalLM.from_config(CONFIGS["tied"]()), fan_in_fan_out=True),
        lambda base: lora(base(), init_lora_weights="pissa"),
        with_norms_trained,
        with_more_tokens,
        added,
    ],
    ids=["plain", "unnamed base", "pissa", "norms", "tokens", "add_adapter"],
)
def test_an_adapters_folder_finds_the_right_base(tmp_path, base, make):
    model = trained(make(base))
    export(tmp_path, model)
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), model)


def test_several_adapters_get_a_folder_each(tmp_path, base):
    model = lora(base())
    model.add_adapter("second", peft.LoraConfig(r=4, **CAUSAL))
    model.set_adapter("second")
    export(tmp_path, trained(model))
    assert_same_logits(peft.PeftModel.from_pretrained(base(), tmp_path / "out/second"), model)


def test_an_adapter_on_a_module_of_ones_own(tmp_path):
    def network():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 2))

    config = peft.LoraConfig(r=2, target_modules=["0", "1"], modules_to_save=["2"], use_dora=True)
    model = trained(peft.get_peft_model(network(), config))
    export(tmp_path, model)
    loaded = peft.PeftModel.from_pretrained(network(), tmp_path / "out")
    assert torch.equal(loaded(TOKENS), model(TOKENS))


def test_an_adapter_is_not_written_where_it_would_load_as_random_weights(tmp_path, base):
    model = trained(lora(base()))
    with pytest.raises(InputError, match=r"has a PEFT adapter.* Export a folder"):
        export(tmp_path, model, "model.safetensors")
    export(tmp_path, model, "all.safetensors")
    assert load_file(tmp_path / "all.safetensors").keys() == model.state_dict().keys()


def test_a_model_inside_another_module(tmp_path, base):
    model = trained(base())
    document = export(tmp_path, nn.ModuleDict({"llm": model, "head": nn.Linear(1, 1)}))
    assert document.exported.left_out == ("head.weight", "head.bias")
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), model)
    both = nn.ModuleDict({"teacher": base(), "student": model})
    with pytest.raises(InputError, match=r"Choose from model\.teacher and model\.student"):
        export(tmp_path, both, "two")
    export(tmp_path, both, "two", part="model.student")
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "two"), model)


def test_a_class_of_ones_own_loads_its_folder(tmp_path):
    class Mine(transformers.GPT2LMHeadModel):
        pass

    model = trained(Mine(CONFIGS["tied"]()))
    export(tmp_path, model)
    assert_same_logits(Mine.from_pretrained(tmp_path / "out"), model)


def test_a_model_whose_layers_were_changed_is_refused(tmp_path, base):
    model = base()
    model.lm_head = nn.Sequential(nn.Linear(16, 32))
    with pytest.raises(InputError, match=r"do not both have lm_head\.0\.bias"):
        export(tmp_path, model)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "run"]


def test_a_bare_state_dict_takes_its_configuration_from_the_folder(tmp_path, base):
    model = trained(base())
    (tmp_path / "out").mkdir()
    with pytest.raises(InputError, match=r"put its config\.json"):
        export(tmp_path, model.state_dict())
    shutil.copy(tmp_path / "base/config.json", tmp_path / "out")
    export(tmp_path, model.state_dict())
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), model)
    model = trained(lora(base()))
    model.peft_config["default"].save_pretrained(tmp_path / "adapter")
    export(tmp_path, model.state_dict(), "adapter")
    assert_same_logits(peft.PeftModel.from_pretrained(base(), tmp_path / "adapter"), model)
