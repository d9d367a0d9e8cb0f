import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from conceptscale.concepts.rules import SCOPES
from conceptscale.models.conceptts.encoder import FusedBlock, ReferenceBlock
from conceptscale.models.conceptts.loss import PackedLabels, compute_conceptts_loss
from conceptscale.models.conceptts.network import (
    HORIZON_SCOPES,
    ConceptTSNetwork,
    NetworkLayout,
    Sizes,
    build_reference_network,
)
from conceptscale.training import seed_global_rng

SMALL_SIZES = {"features": 3, "encoder_blocks": 2, "width": 5, "attention": 3, "embedding": 2, "summary": 3, "gru": 2}


@st.composite
def draw_layout(draw):
    counts = {scope: count for scope in SCOPES if (count := draw(st.integers(0, 2)))}
    known = draw(st.integers(0, 2))
    horizon = draw(st.integers(1, 14))
    bridge = draw(st.booleans()) or (not known and any(scope in counts for scope in HORIZON_SCOPES))
    window = draw(st.integers(1, 21)), horizon, draw(st.integers(1, min(horizon, 5)))
    return NetworkLayout(known + draw(st.integers(1, 2)), known, *window, counts, draw(st.sampled_from([0, 2])), bridge)


def make_inputs(layout, batch):
    shapes = (layout.lookback, layout.channel_count), (layout.horizon, layout.known_count), (layout.horizon,)
    return [torch.randn(batch, *shape, dtype=torch.double) for shape in shapes]


@settings(max_examples=30)
@given(draw_layout(), st.integers(1, 5), st.sampled_from([1, 3, 51]), st.integers(1, 3))
def test_fused_and_reference_networks_agree_on_outputs_and_gradients(layout, patch, kernel, batch):
    with seed_global_rng(0):
        fused = ConceptTSNetwork(layout, Sizes(patch=patch, kernel=kernel, decoder_hidden=7, **SMALL_SIZES)).double()
        for weight in fused.parameters():  # zeros and repeats in the initial weights could mask an error
            torch.nn.init.normal_(weight, std=0.4)
        past, future, target = make_inputs(layout, batch)
        labels = {
            scope: torch.rand_like(logits).round()
            for scope, logits in fused.predict_concepts(past, future).logits.items()
        }
    results = []
    for network in (fused, build_reference_network(fused)):
        forecast, prediction = network(past, future)
        loss = compute_conceptts_loss(forecast, prediction, target, labels, layout.sub_window, 0.1)
        results.append([forecast, *torch.autograd.grad(loss, list(fused.parameters()), materialize_grads=True)])
    assert results[0][0].shape == (batch, layout.horizon)
    torch.testing.assert_close(*results, rtol=1e-8, atol=1e-10)


def test_reference_network_has_no_fused_layer():
    fused = ConceptTSNetwork(NetworkLayout(2, 1, 8, 8, 4, {"forecast": 2}), Sizes(**SMALL_SIZES))
    fused_types = {"FusedBlock", "FusedEncoder", "FusedReadout", "FusedConceptLinear"}
    assert fused_types <= {type(module).__name__ for module in fused.modules()}
    assert not fused_types & {type(module).__name__ for module in build_reference_network(fused).modules()}


@pytest.mark.parametrize("patches", [128, 129])
def test_blocks_agree_on_either_side_of_the_switch_to_convolution(patches):
    with seed_global_rng(0):
        block = FusedBlock(2, 3, 51, 2)
        rows = torch.randn(2, 6, patches)
    torch.testing.assert_close(block(rows), ReferenceBlock.forward(block, rows))


def test_the_last_sub_window_gives_the_steps_that_it_covers():
    layout = NetworkLayout(1, 0, 8, horizon=10, sub_window=4, concept_counts={})
    starts, _, _ = layout.locate_segments("forecast")
    assert layout.join_segments((starts[:, None] + torch.arange(4))[None]).tolist() == [list(range(10))]


@pytest.mark.parametrize(
    ("segment_count", "expected"), [(5, [2, 3, 4]), (3, [0, 1, 2]), (2, [1, 0, 1]), (1, [0, 0, 0])]
)
def test_lookback_segments_align_with_the_end_of_the_horizon(segment_count, expected):
    aligned = NetworkLayout(1, 0, 8, 12, 4, {}).align_segments(torch.arange(segment_count)[None, :, None])
    assert aligned.flatten().tolist() == expected


def test_a_missing_target_gives_no_gradient_and_no_nan():
    layout = NetworkLayout(1, 0, 8, 4, 4, {"lookback": 1})
    with seed_global_rng(0):
        past, future, target = make_inputs(layout, 2)
        forecast, prediction = ConceptTSNetwork(layout, Sizes(**SMALL_SIZES)).double()(past, future)
    target[0, 1] = torch.nan
    loss = compute_conceptts_loss(forecast, prediction, target, {"lookback": torch.ones(2, 1, 1).double()}, 4, 0.01)
    (gradient,) = torch.autograd.grad(loss, forecast)
    assert torch.equal(gradient.abs() * 7, (~target.isnan()).double())


@given(st.integers(1, 9), st.integers(1, 5), st.integers(1, 11))
def test_packed_labels_round_trip(window_count, segment_count, concept_count):
    labels = np.random.default_rng(0).integers(2, size=(window_count, segment_count, concept_count)).astype(np.float32)
    packed = PackedLabels(({"forecast": row[None]} for row in labels), torch.device("cpu"))
    assert np.array_equal(packed[torch.arange(window_count).flip(0)]["forecast"], labels[::-1])
