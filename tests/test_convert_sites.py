"""What `convert` recognises in a method, and what it must leave alone."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import random_modules
from support.models import assert_same, converted_pair, fusions, results
from torch import nn

import fused_act

SLOPE = 0.2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.other = nn.Linear(6, 6), nn.Linear(6, 6)
        self.norm = nn.BatchNorm1d(6)
        self.relu, self.relu_, self.silu = nn.ReLU(), nn.ReLU(inplace=True), nn.SiLU()
        self.layers = nn.ModuleList([nn.Linear(6, 6), nn.Tanh()])
        self.stack = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
        self.drop = nn.Dropout(0.0)
        self.bias = nn.Parameter(torch.randn(6))
        self.scale = 1.5
        self.optional = None

    def doubled_in_place(self, x):
        return x.mul_(2)

    def normalized(self, x):
        return self.norm(x)

    def helper(self, x):
        return self.relu(self.fc(x))


CASES = {}


def fuses(*expected, explains=None):
    """Registers a `forward`, with the fused calls that it must make."""

    def register(forward):
        CASES[forward.__name__] = (forward, list(expected), explains)
        return forward

    return register


@fuses("bias relu", "residual relu", "norm relu")
def one_module_at_three_sites(self, x, y):
    return self.relu(self.norm(self.relu(self.relu(self.fc(x)) + y) @ self.other.weight))


@fuses("bias gelu_tanh", "bias leaky_relu", "bias sigmoid", "bias tanh", "bias elu")
def functional_and_method_spellings(self, x, y):
    a = F.gelu(self.fc(x), approximate="tanh")
    b = nn.functional.leaky_relu(self.fc(a), SLOPE, inplace=True)
    c = self.fc(b).sigmoid()
    return torch.tanh_(self.fc(c)) - F.elu(self.fc(y), alpha=self.scale)


@fuses("bias residual relu")
def statements_with_augmented_assignment(self, x, y):
    out = self.fc(x)
    out += y
    out = self.relu_(out)
    return out


@fuses("norm residual relu")
def a_branch_between_the_norm_and_the_add(self, x, y):
    out = self.norm(self.fc(x))
    if self.optional is None:
        y = self.other(y)
    return (y + out).relu_()


@fuses("bias silu gate")
def swiglu(self, x, y):
    return self.silu(self.fc(x)) * self.other(y)


@fuses("silu gate")
def gate_on_the_left(self, x, y):
    a, b = torch.cat([x, y], 1).chunk(2, 1)
    return torch.mul(b, F.silu(a))


@fuses("tanh sigmoid_gate", "bias tanh sigmoid_gate")
def gated_tanh(self, x, y):
    gate = torch.sigmoid(y)
    filtered = torch.tanh(x)
    return gate * filtered - self.fc(x).tanh() * self.other(y).sigmoid()


@fuses("bias leaky_relu gain")
def gain_and_clamp(self, x, y):
    x = F.leaky_relu(x + self.bias, 0.2) * math.sqrt(2)
    return x.clamp(-self.scale, self.scale)


@fuses("bias elu")
def an_idle_step_in_place_leaves_the_result_free_to_change(self, x, y):
    return F.dropout(F.elu(self.fc(x)), 0.0, True, True).exp_()


@fuses("bias tanh", "bias relu")
def indexed_modules_and_helper_methods(self, x, y):
    return self.helper(self.layers[1](self.layers[0](x)))


@fuses(*["bias relu"] * 3)
def in_a_loop(self, x, y):
    for _ in range(3):
        hidden = self.fc(x)
        x = self.relu(hidden)
    return x


@fuses("relu", explains="self.fc, as its result is used elsewhere too")
def an_intermediate_that_is_used_again(self, x, y):
    hidden = self.fc(x)
    out = F.relu(hidden)
    return out - hidden


@fuses("relu", "relu", explains="used elsewhere too")
def an_intermediate_that_the_next_iteration_reads(self, x, y):
    for _ in range(2):
        x = x - y
        y = self.fc(x)
        x = F.relu(y)
    return x


@fuses("relu")
def an_intermediate_that_a_closure_reads(self, x, y):
    hidden = self.fc(x)
    out = F.relu(hidden)
    return (lambda: out - hidden)()


@fuses("bias relu", explains="self.relu, as its result is used elsewhere too")
def an_activation_that_is_used_again(self, x, y):
    hidden = self.relu(self.fc(x))
    gated = hidden * y
    return gated - hidden


@fuses("relu")
def an_augmented_assignment_that_the_caller_sees(self, x, y):
    alias = x
    x += y
    return F.relu(x) - alias


@fuses("relu")
def an_in_place_activation_that_the_caller_sees(self, x, y):
    return self.relu_(x) * self.scale


@fuses("relu", explains="may change the input")
def code_in_between_that_changes_the_input(self, x, y):
    return F.relu(x) * self.doubled_in_place(x).detach()


@fuses("sigmoid gain", "tanh sigmoid_gate", "bias gelu", "norm residual silu")
def operands_that_are_changed_afterwards(self, x, y):
    out = torch.sigmoid(x) * self.scale - x.tanh() * y.sigmoid() - F.gelu(x + self.bias)
    out = out - self.silu(self.norm(self.fc(out)) + y)
    x += out
    y += out
    return out


@fuses("bias relu", "bias relu", "bias relu", "bias tanh")
def layers_from_a_list(self, x, y):
    for index, layer in enumerate(self.stack[:2]):
        x = F.relu(layer(x)) - index
    last = len(self.stack) - 1
    return torch.tanh(self.stack[-1](F.relu(self.stack[last](x))))


@fuses("bias relu", "relu", "relu")
def values_that_a_loop_reads(self, x, y):
    hidden = F.relu(self.fc(x))
    for _ in range(3):
        y = y - self.drop(hidden)
    again = self.fc(x)
    for _ in range(2):
        y = y - F.relu(again)
    return y


@fuses("norm identity", "relu")
def a_norm_whose_reader_may_not_run(self, x, y):
    hidden = self.norm(self.fc(x))
    if not self.training:
        return F.relu(hidden)
    return F.relu(y)


@fuses("norm identity", "relu", explains="may use its running statistics")
def a_norm_whose_statistics_are_read_in_between(self, x, y):
    hidden = self.norm(self.fc(x))
    mean = self.norm.running_mean.clone()
    return F.relu(hidden) - mean


@fuses(*["norm identity"] * 2, "relu", explains="may use its running statistics")
def a_norm_that_a_helper_calls_in_between(self, x, y):
    hidden = self.norm(self.fc(x))
    other = self.normalized(y)
    return F.relu(hidden) - other


@fuses("gelu", explains="backward would keep both addends")
def a_residual_that_would_cost_memory(self, x, y):
    return F.gelu(x + y)


@fuses("relu", "sigmoid")
def operands_that_broadcast_the_other_way(self, x, y):
    return F.relu(x[:1] + y) - torch.sigmoid(x[:, :1]) * y


@fuses("relu")
def an_operand_with_other_strides(self, x, y):
    return y.T.contiguous().T * F.relu(x)


@fuses("bias relu")
def a_cast_that_depends_on_the_dtype(self, x, y):
    x = self.drop(self.relu(self.fc(x.float().double())))
    if x.dtype != y.dtype:
        x = x.to(y.dtype)
    return x


@fuses(*["norm identity"] * 2, "silu", explains="may use its running statistics")
def a_norm_that_is_called_again_in_between(self, x, y):
    first = self.norm(self.fc(x))
    second = self.norm(y).detach()
    return self.silu(first) - second


@fuses("bias relu", "tanh")
def steps_that_end_a_branch(self, x, y):
    if self.optional is not None:
        hidden = self.norm(x)
    elif len(x) > 1:
        hidden = self.fc(x)
    else:
        hidden = self.other(x)
    out = F.relu(hidden)
    if len(x) == 1:  # noqa: SIM108
        second = self.fc(y)
    else:
        second = self.other(y)
    return out - second.tanh()


@fuses("relu")
def a_step_that_ends_a_branch_and_is_used_again(self, x, y):
    if len(x) > 1:
        y = y - 1
        x = self.fc(x)
    return F.relu(x) - x - y


@fuses()
def a_branch_that_is_not_taken(self, x, y):
    if self.optional is not None:
        return self.relu(self.fc(x))
    return x - y


@fuses("bias squared_relu", "squared_relu")
def a_squared_relu(self, x, y):
    return F.relu(self.fc(x)).square() - torch.relu(y) ** 2


@fuses("norm relu", "norm residual silu")
def idle_steps_between(self, x, y):
    hidden = self.norm(x)
    if self.optional is not None:
        hidden = self.optional(hidden)
    hidden = self.relu(hidden)
    return self.silu(self.drop(self.norm(hidden)) + y)


@fuses("bias relu")
def values_that_are_not_tensors(self, x, y):
    shape = [1] + [2]  # noqa: RUF005
    return F.relu(self.fc(x)) - len(shape * 2) - F.relu(torch.tensor(-1) + 2) * 3


def block_with(forward):
    return type("Block", (Block,), {"forward": forward})()


def inputs():
    return torch.randn(2, 4, 6, dtype=torch.float64).unbind()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("with_examples", [False, True])
def test_a_site(name, with_examples):
    forward, expected, explanation = CASES[name]
    model, original = converted_pair(block_with(forward), *inputs() * with_examples)
    for training in (True, False):
        assert_same(model.train(training), original.train(training), *inputs())
    assert fusions(model, *inputs()) == expected
    report = fused_act.explain(model)
    assert (explanation or " activations fused") in report
    assert ("apart" in report) == (explanation is not None)


def test_attributes_and_branches_stay_live():
    def forward(self, x, y=None):
        hidden = F.dropout(F.leaky_relu(self.fc(x), self.scale) * self.scale, 1.0, self.training)
        if self.optional is not None:
            hidden = self.optional(hidden)
        return hidden if y is None else hidden + y

    x, y = inputs()
    model, original = converted_pair(block_with(forward), x)
    assert fusions(model, x) == ["bias leaky_relu gain dropout"]
    assert_same(model, original, x)
    for each in (model, original):
        each.eval()
        each.scale, each.optional = -3.0, torch.cos
    assert_same(model, original, x, y)
    assert fusions(model, x) == ["bias leaky_relu gain"]


class Dropping(Block):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(0.25)


class AfterALayer(Dropping):
    def forward(self, x, y):
        return self.drop(self.fc(x)) + y


class AsAFunction(Dropping):
    def forward(self, x, y):
        return y + F.dropout(x.sin(), 0.25, self.training)


class BeforeABroadcastSum(Dropping):
    def forward(self, x, y):
        return self.drop(self.fc(x)) + y[0].unsqueeze(0)


class BeforeMoreRandomNumbers(Dropping):
    def forward(self, x, y):
        return self.drop(x) + self.drop(y)


@pytest.mark.parametrize(
    "kind, expected",
    [
        (AfterALayer, ["bias identity dropout skip"]),
        (AsAFunction, ["identity dropout skip"]),
        (BeforeABroadcastSum, ["bias identity dropout"]),
        (BeforeMoreRandomNumbers, ["identity dropout", "identity dropout skip"]),
    ],
)
def test_dropout_with_no_activation(kind, expected, monkeypatch):
    model, original = converted_pair(kind())
    x, y = inputs()
    assert fusions(model, x, y) == expected
    assert_same(model.eval(), original.eval(), x, y)
    torch.manual_seed(1)
    fused = results(model.train(), x, y)
    monkeypatch.setattr(F, "dropout", fused_act.functional.dropout)
    torch.manual_seed(1)
    torch.testing.assert_close(fused, results(original.train(), x, y))


def test_super_and_private_names():
    class Parent(Block):
        def forward(self, x):
            return x.cos()

    class Child(Parent):
        __shift = 2.0

        def forward(self, x, *, scale=3):
            return super().forward(self.relu(self.fc(x)) * scale) - self.__shift

    x, _ = inputs()
    model, original = converted_pair(Child(), x)
    assert fusions(model, x) == ["bias relu gain"], fused_act.explain(model)
    assert_same(model, original, x)


def test_source_that_cannot_be_trusted_is_left_alone(tmp_path):
    text = "def forward(self, x):\n    return self.relu(self.fc(x)) * 2\n"
    stale = tmp_path / "stale.py"
    stale.write_text(text.replace("2", "3"))
    x, _ = inputs()
    for filename, reason in (
        ("<nowhere>", "is not available"),
        (str(stale), "differs from the code"),
    ):
        namespace = {}
        exec(compile(text, filename, "exec"), namespace)
        model, original = converted_pair(block_with(namespace["forward"]), x)
        assert reason in fused_act.explain(model)
        assert_same(model, original, x)


def test_a_model_that_does_not_repeat_itself_is_fused_unchecked():
    counter = iter(range(100))

    def forward(self, x):
        return self.relu(self.fc(x)) - next(counter)

    model, _ = converted_pair(block_with(forward), inputs()[0])
    assert "does not give the same results twice" in fused_act.explain(model)
    assert fusions(model, inputs()[0]) == ["bias relu"]


def test_random_sources():
    assert sum(map(random_modules.compare, range(400))) > 1000
