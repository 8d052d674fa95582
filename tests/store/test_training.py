"""Real models, optimizers, schedulers and loaders resume as if they had never stopped."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler, swa_utils
from torchdata.stateful_dataloader import StatefulDataLoader

import checkpace
from checkpace import InputError, RestoreError
from tests.store.helpers import Wrapper
from tests.support.training import Net, frozen, new_state, train

OPTIMIZERS = [
    torch.optim.AdamW,
    functools.partial(torch.optim.AdamW, fused=True),
    functools.partial(torch.optim.SGD, momentum=0.9),
    torch.optim.Adafactor,
    torch.optim.Adagrad,
    torch.optim.NAdam,
    torch.optim.ASGD,
]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("stop", [0, 3])
def test_resuming_is_bit_exact(round_trip, optimizer, stop):
    expected = frozen(train(new_state(optimizer=optimizer), 7))
    fresh = new_state(seed=1, optimizer=optimizer)
    resumed = round_trip(train(new_state(optimizer=optimizer), stop), fresh)
    assert frozen(train(resumed, 7 - stop)) == expected
    assert resumed["model"].head.weight is resumed["model"].embed.weight


def test_saving_changes_nothing(location):
    state = new_state()
    before = frozen([state, torch.get_rng_state()])
    with checkpace.Store(location) as store:
        store.save(0, state)
    assert frozen([state, torch.get_rng_state()]) == before
    assert not state["optimizer"].state


def test_a_rollback_drops_state_that_the_optimizer_gained_since(location):
    state = new_state()
    before = frozen(state)
    with checkpace.Store(location) as store:
        store.save(0, state)
        store.restore(train(state, 3))
    assert frozen(state) == before


def test_later_changes_never_reach_the_checkpoint(location):
    state = train(new_state(), 2) | {"big": torch.ones(20_000_000), "log": [[1]]}
    expected = frozen(state)
    with checkpace.Store(location) as store:
        store.save(2, state)
        state["big"][-1] = state["log"][0][0] = 5
        train(state, 1)["big"].zero_()
        store.restore(state)
    assert frozen(state) == expected


SCHEDULERS = {
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "one_cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=20),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, step_size_up=2),
    "averaging": lambda o: swa_utils.SWALR(o, 0.05),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1), lr_scheduler.CosineAnnealingLR(o, 9)], [4]
    ),
    "holds_a_function": lambda o: Custom(o, lambda step: 0.9**step),
}


class Custom(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, factor):
        self.factor = factor
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * self.factor(self.last_epoch) for rate in self.base_lrs]


@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers(round_trip, name):
    def build(seed=0):
        state = new_state(seed)
        return state | {"scheduler": SCHEDULERS[name](state["optimizer"])}

    expected = train(build(), 7)
    fresh = build(1)
    resumed = train(round_trip(train(build(), 3), fresh), 4)
    for part in ("model", "optimizer"):
        assert frozen(resumed[part]) == frozen(expected[part])


def test_a_gradient_scaler(round_trip):
    scaler = torch.amp.GradScaler("cpu", init_scale=8, growth_interval=2)
    optimizer = torch.optim.SGD([weight := torch.ones(1, requires_grad=True)])
    for _ in range(3):
        scaler.scale(weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    into = round_trip({"scaler": scaler}, {"scaler": torch.amp.GradScaler("cpu")})
    assert into["scaler"].state_dict() == scaler.state_dict()
    assert into["scaler"].get_scale() == 16


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_resumes_in_place(round_trip, workers):
    def loader():
        order = torch.Generator().manual_seed(3)
        return StatefulDataLoader(range(40), 4, shuffle=True, num_workers=workers, generator=order)

    batches = iter(saved := loader())
    next(batches), next(batches)
    into = round_trip({"loader": saved}, {"loader": loader()})
    assert frozen(list(into["loader"])) == frozen([next(batches) for _ in range(8)])


def test_float32_state_of_bfloat16_parameters_is_not_rounded(round_trip):
    def build():
        model = nn.Linear(3, 3).bfloat16()
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters())}

    saved = build()
    saved["optimizer"].state[saved["model"].weight]["master"] = torch.randn(3, 3)
    assert frozen(round_trip(saved, build())) == frozen(saved)


def test_optimizer_state_follows_its_parameter_when_the_order_changes(round_trip):
    def build(order):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        return {"model": model, "adam": torch.optim.Adam(list(model.named_parameters())[::order])}

    saved = build(1)
    saved["model"](torch.randn(2)).square().sum().backward()
    saved["adam"].step()
    into = round_trip(saved, build(-1))
    for was, now in zip(saved["model"].parameters(), into["model"].parameters(), strict=True):
        assert frozen(into["adam"].state[now]) == frozen(saved["adam"].state[was])
    assert into["adam"].param_groups[0]["param_names"][0] == "1.bias"


def test_an_optimizer_without_its_model_goes_by_position(round_trip):
    saved = train(new_state(), 2)
    into = round_trip(saved, {"optimizer": new_state()["optimizer"]}, skip=["model", "scheduler"])
    assert frozen(into["optimizer"]) == frozen(saved["optimizer"])


def test_wrappers_do_not_change_the_keys(round_trip):
    def compiled(model):
        model.body = torch.compile(model.body, backend="eager")
        return nn.DataParallel(torch.compile(model, backend="eager"))

    saved = train(new_state(), 2)
    into = round_trip(saved, new_state(1, compiled))
    assert frozen(list(into["model"].parameters())) == frozen(list(saved["model"].parameters()))
    assert frozen(round_trip(into, new_state(2))) == frozen(saved)


class Counting(nn.Linear):
    calls = ()

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_extra_state_and_hooks(round_trip):
    def halve(module, state, prefix, _):
        state[prefix + "weight"] = state[prefix + "weight"] / 2

    def double(module, state, prefix, *_):
        state[prefix + "weight"] = state[prefix + "weight"] * 2

    def build():
        hooked = nn.Linear(2, 2)
        hooked.register_state_dict_post_hook(halve)
        hooked.register_load_state_dict_pre_hook(double)
        return {"counting": Counting(2, 2), "hooked": hooked}

    saved = build()
    saved["counting"].calls = (1, torch.ones(2))
    into = round_trip(saved, build())
    assert frozen(into) == frozen(saved)
    assert torch.equal(into["hooked"].weight, saved["hooked"].weight)


class Average:
    """Begins as an alias of the model's own tensors, as a careless moving average does."""

    def __init__(self, model):
        self.shadow = model.state_dict()

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


def test_an_object_that_shares_the_models_memory_does_not_overwrite_it(round_trip):
    def build():
        model = nn.Linear(2, 2)
        return {"average": Average(model), "model": model}

    saved = build()
    saved["average"].shadow = nn.Linear(2, 2).state_dict()
    assert frozen(round_trip(saved, build())) == frozen(saved)


def test_state_dicts_and_their_objects_are_interchangeable(round_trip):
    saved = train(new_state(), 2)
    as_dicts = {name: copy.deepcopy(part.state_dict()) for name, part in saved.items()}
    assert frozen(round_trip(as_dicts, new_state(1))) == frozen(saved)
    weights = round_trip({"model": saved["model"]}, {"model": None})["model"]
    assert frozen(weights) == frozen(saved["model"])


def with_model(model):
    return {"model": model}


def regrouped():
    state = new_state()
    first, *rest = state["model"].parameters()
    return state | {"optimizer": torch.optim.AdamW([{"params": [first]}, {"params": rest}])}


def fewer():
    state = new_state()
    return state | {"optimizer": torch.optim.AdamW(state["model"].body.parameters())}


def other_schedule():
    state = new_state()
    return state | {"scheduler": lr_scheduler.CosineAnnealingLR(state["optimizer"], 9)}


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (lambda: new_state(width=5), r"model.embed.weight is float32\[31, 5\], and was saved as "),
        (lambda: with_model(Net().half()), r"model.embed.weight is float16\[31, 13\]"),
        (lambda: with_model(Net().body), "model.0.weight is not in the checkpoint"),
        (lambda: with_model(Net().body), "model.embed.weight is not in the state"),
        (lambda: new_state() | {"ema": Net()}, "ema is not in the checkpoint"),
        (lambda: with_model(torch.zeros(1)), "model is of type Tensor, and was saved as module"),
        (lambda: with_model(Net().to("meta")), "meta device"),
        (lambda: new_state(optimizer=torch.optim.SGD), "type SGD, and was saved as AdamW"),
        (lambda: new_state(optimizer=torch.optim.Adamax), "type Adamax, and was saved as AdamW"),
        (regrouped, r"optimizer has groups of \[1, 6\] parameters, and had \[7\]"),
        (fewer, "do not both train model.embed.weight"),
        (other_schedule, "type CosineAnnealingLR, and was saved as MultiStepLR"),
    ],
)
def test_a_state_that_does_not_match_is_named_and_untouched(round_trip, build, problem):
    into = build()
    comparable = "meta" not in problem
    before = comparable and frozen(into)
    with pytest.raises(RestoreError, match=problem) as caught:
        round_trip(train(new_state(5), 2), into)
    assert not caught.value.state_modified
    assert (comparable and frozen(into)) == before


def test_skipping_a_part_and_a_layer(round_trip):
    saved, into = train(new_state(), 2), new_state(1)
    into["model"].body[0] = layer = nn.Linear(2, 2)
    before = frozen(layer)
    round_trip(saved, into, skip=["optimizer", "model.body.0"])
    assert frozen(layer) == before
    assert not into["optimizer"].state
    assert frozen(into["model"].embed) == frozen(saved["model"].embed)


def test_a_misspelt_skip_is_an_error(round_trip):
    with pytest.raises(RestoreError, match="skip names optimiser"):
        round_trip(new_state(), new_state(), skip="optimiser")


def test_parts_that_the_state_lacks_are_named(location, caplog):
    with checkpace.Store(location) as store:
        store.save(1, new_state())
        assert store.restore({"model": Net()}, skip="optimizer") == 1
    assert [finding.code for finding in store.findings] == ["parts_not_restored"]
    assert "also holds scheduler, which" in caplog.text


def test_saving_and_restoring_under_inference_mode(location):
    state = train(new_state(), 1) | {"view": torch.randn(3, 4).t()}
    expected, into = frozen(state), new_state(1) | {"view": torch.zeros(3, 4).t()}
    with checkpace.Store(location) as store:
        with torch.inference_mode():
            store.save(1, state)
            store.restore(into)
        assert frozen(into) == expected
        store.save(2, train(into, 1))


@pytest.mark.parametrize(
    ("step", "state", "problem"),
    [
        (-1, {}, "The step is -1"),
        (1.5, {}, "The step is 1.5"),
        ("3", {}, "The step is '3'"),
        (1, nn.Linear(1, 1), "must be a dict of named parts"),
    ],
)
def test_bad_arguments_to_save(location, step, state, problem):
    with checkpace.Store(location) as store, pytest.raises(InputError, match=problem):
        store.save(step, state)


def test_a_loose_parameter_does_not_cost_the_others_their_names(round_trip):
    def build(order):
        model, loose = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), nn.Parameter(torch.ones(2))
        adam = torch.optim.Adam([*list(model.parameters())[::order], loose])
        return {"model": model, "loose": loose, "adam": adam}

    saved = build(1)
    saved["model"](saved["loose"]).square().sum().backward()
    saved["adam"].step()
    into = round_trip(saved, build(-1))
    for find in (lambda state: state["model"][0].weight, lambda state: state["loose"]):
        assert frozen(into["adam"].state[find(into)]) == frozen(saved["adam"].state[find(saved)])


def test_skipping_the_model_spares_it_from_those_who_share_it(round_trip):
    def build():
        model = nn.Linear(2, 2)
        return {"average": Average(model), "model": model}

    into = build()
    before = frozen(into["model"])
    assert frozen(round_trip(build(), into, skip="model")["model"]) == before
    with pytest.raises(RestoreError, match=r"embed\.weight is tied to model\.head\.weight, which"):
        round_trip(new_state(), new_state(), skip="model.head")


def test_an_object_that_wraps_the_model_and_optimizer(round_trip):
    saved = {"all": Wrapper(**train(new_state(), 2))}
    assert frozen(round_trip(saved, {"all": Wrapper(**new_state(1))})) == frozen(saved)
    with pytest.raises(RestoreError, match=r"all\.model\.embed\.weight is float32") as caught:
        round_trip(saved, {"all": Wrapper(**new_state(width=5))})
    assert not caught.value.state_modified


@pytest.mark.filterwarnings("ignore")
def test_quantized_models(round_trip):
    def build():
        training = nn.Sequential(nn.Linear(4, 4))
        training.qconfig = quantization.get_default_qat_qconfig()
        dynamic = quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))
        return {"training": quantization.prepare_qat(training), "dynamic": Wrapper(net=dynamic)}

    saved, sample = build(), torch.randn(3, 4)
    saved["training"](sample)
    into = round_trip(saved, build())
    assert frozen(into["training"]) == frozen(saved["training"])
    assert torch.equal(into["dynamic"].parts["net"](sample), saved["dynamic"].parts["net"](sample))


def test_activation_checkpointing_can_be_switched_on(round_trip):
    def wrap(model):
        model.body = checkpoint_wrapper(torch.compile(model.body, backend="eager"))
        return model

    saved = train(new_state(), 2)
    assert frozen(round_trip(round_trip(saved, new_state(1, wrap)), new_state(2))) == frozen(saved)
