"""Recurrent layers as on CUDA, where cuDNN has no backward pass for one that ran in eval mode."""

import torch
import torch.nn.functional as F

_REFUSAL = "cudnn RNN backward can only be called in training mode"
_LAYERS = [
    f"{kind}.{form}"
    for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for form in ("input", "data")
]


def kernels(operator):
    """Kernels that are made of other operators, by name. `operator(name)` finds one of torch's."""
    layers = {name: _refusing_backward_in_eval_mode(operator(name)) for name in _LAYERS}
    return layers | {"_thnn_fused_lstm_cell": _lstm_cell, "_thnn_fused_gru_cell": _gru_cell}


def _refusing_backward_in_eval_mode(op):
    place = [argument.name for argument in op._schema.arguments].index("train")

    def kernel(*args):
        outputs = op.decompose(*args)
        if args[place] or not torch.backends.cudnn.enabled:
            return outputs
        # Not a hook: a Python error inside this device's backward pass would abort the process.
        return torch._C._functions.DelayedError(_REFUSAL, len(outputs))(*outputs)

    return kernel


# On an accelerator torch asks for these two cells, and the CPU has no kernels for them.
def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = _biased(hidden_gates, hidden_bias) + _biased(input_gates, input_bias)
    enter, forget, new, leave = gates.chunk(4, 1)
    cell = F.sigmoid(forget) * cell + F.sigmoid(enter) * F.tanh(new)
    return F.sigmoid(leave) * F.tanh(cell), cell, gates


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    of_input = _biased(input_gates, input_bias).chunk(3, 1)
    of_hidden = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    reset, keep = (F.sigmoid(of_hidden[gate] + of_input[gate]) for gate in (0, 1))
    new = F.tanh(of_input[2] + of_hidden[2] * reset)
    return (hidden - new) * keep + new, input_gates


def _biased(gates, bias):
    return gates if bias is None else gates + bias
