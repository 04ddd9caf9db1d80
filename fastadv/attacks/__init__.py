"""Attacks as functions of `(model, images, labels)`. Pixels are in [0, 1], and the model is not modified."""

from fastadv.attacks.functional import apgd_ce, apgd_t, cw, deepfool, fgsm, ifgsm, mi_fgsm, pgd, square

__all__ = ["apgd_ce", "apgd_t", "cw", "deepfool", "fgsm", "ifgsm", "mi_fgsm", "pgd", "square"]
