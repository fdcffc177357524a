"""Seeded Gaussian embeddings, and the metrics of a ``RidgeFit`` on them."""

import numpy as np
import torch


def sample_embeddings(class_sizes, width=60, noise=2.5, seed=0):
    """Sample float32 embeddings and labels. The class means are the same for every seed."""
    means = np.random.default_rng(99).normal(size=(len(class_sizes), width))
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    deviations = noise * np.random.default_rng(seed).normal(size=(len(labels), width))
    return (means[labels] + deviations + 2).astype(np.float32), labels


def make_near_duplicates(embeddings, labels, count=4):
    """Replace each sample with ``count`` consecutive, slightly perturbed duplicates."""
    duplicates = embeddings.repeat(count, 0)
    jitter = 0.5 * np.random.default_rng(5).normal(size=duplicates.shape)
    return (duplicates + jitter).astype(np.float32), labels.repeat(count)


def compute_logits(fit, embeddings):
    return torch.from_numpy(embeddings) @ fit.weight.mT + fit.bias


def compute_accuracy(fit, embeddings, labels):
    return 100 * compute_is_correct(fit, embeddings, labels).mean()


def sample_wide_embeddings(class_sizes, noise=4.0, seed=0):
    """Sample embeddings of width 200, which by default are noisier than ``sample_embeddings``'."""
    return sample_embeddings(class_sizes, 200, noise, seed)


def compute_is_correct(fit, embeddings, labels):
    return compute_logits(fit, embeddings).argmax(1).numpy() == labels
