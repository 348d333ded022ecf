import numpy as np
from scipy.special import logsumexp

from flows.density.bound import Terms
from flows.density.sums import add_draws, bound, effective_sample_size, elbo_terms, milestones, no_draws


def test_records_follow_the_formulas_however_the_draws_are_cut():
    terms = np.random.default_rng(0).normal([[[300]], [[-50]], [[-9000]]], 2, (3, 4, 37))
    whole = add_draws(no_draws(4), Terms(*terms))[:, -1]
    pieces = no_draws(4)
    for piece in np.split(terms, [1, 6, 30], axis=2):
        pieces = add_draws(pieces, Terms(*piece))[:, -1]
    assert (pieces == whole).all()

    log_weight = terms.sum(0)
    weights = np.exp(log_weight - log_weight.max(1, keepdims=True))
    np.testing.assert_allclose(
        bound(whole, 10 * np.log(2)), -logsumexp(log_weight, 1, b=1 / 37) / 10 / np.log(2)
    )
    np.testing.assert_allclose(effective_sample_size(whole), weights.sum(1) ** 2 / (weights**2).sum(1))
    np.testing.assert_allclose(elbo_terms(whole, 10)["augmentation"], -terms[1].mean(1) / 10)


def test_non_finite_weights_are_counted_and_never_dropped():
    flow = np.array([[0, np.nan, 0], [0, np.inf, 0], [-np.inf, 0, -np.inf], [0, 0, 0]])
    sums = add_draws(no_draws(4), Terms(np.zeros((4, 3)), np.zeros((4, 3)), flow))[:, -1]
    assert sums["non_finite"].tolist() == [1, 1, 2, 0]
    np.testing.assert_allclose(bound(sums, np.log(2)), [np.nan, -np.inf, np.log2(3), 0], atol=1e-12)


def test_milestones():
    assert [milestones(k) for k in (1, 4, 6)] == [[1], [1, 2, 4], [1, 2, 4, 6]]
