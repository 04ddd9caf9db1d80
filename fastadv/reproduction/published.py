"""The published results. None marks a value that the paper does not report."""

WHITE_BOX: dict[str, dict[str, tuple[float, ...]]] = {
    "mnist": {
        "NT": (99.24, 11.65, 0.31, 0.01),
        "FAT": (99.34, 89.04, 1.19, 0.17),
        "EAT-A": (99.35, 83.48, 18.75, 10.13),
        "EAT-B": (99.31, 80.16, 48.13, 37.85),
        "EAT-C": (99.20, 82.48, 4.00, 1.29),
        "EAT-D": (97.66, 56.85, 0.87, 0.29),
        "PAT": (98.41, 95.56, 92.64, 92.08),
        "SADS": (98.89, 94.78, 89.35, 88.51),
    },
    "fashion-mnist": {
        "NT": (91.42, 6.46, 1.01, 0.16),
        "FAT": (90.45, 83.43, 21.26, 16.65),
        "EAT-A": (91.17, 76.22, 9.52, 4.92),
        "EAT-B": (90.18, 73.48, 7.59, 3.56),
        "EAT-C": (90.18, 73.48, 7.59, 3.56),
        "EAT-D": (83.81, 47.41, 24.23, 18.26),
        "PAT": (84.55, 77.30, 75.95, 75.18),
        "SADS": (85.21, 75.81, 71.14, 69.51),
    },
    "cifar10": {
        "NT": (91.52, 14.00, 0.00, 0.00),
        "FAT": (92.42, 98.58, 0.09, 0.05),
        "EAT-A": (90.80, 82.14, 10.56, 4.69),
        "EAT-B": (90.43, 60.59, 32.76, 28.90),
        "EAT-C": (90.28, 66.49, 36.49, 29.41),
        "PAT": (79.44, 53.25, 50.53, 50.08),
        "SADS": (75.93, 48.16, 44.29, 43.48),
    },
}
"""The SADS paper's Tables 1 to 3: clean, FGSM, IFGSM and PGD."""

BLACK_BOX_SOURCES = {
    "mnist": ("mnist-a", "mnist-b"),
    "fashion-mnist": ("mnist-a", "mnist-b"),
    "cifar10": ("vgg19", "resnet18"),
}
BLACK_BOX: dict[str, dict[str, tuple[float, ...]]] = {
    "mnist": {
        "NT": (29.09, 10.69, 28.13, 12.32),
        "FAT": (79.49, 72.44, 72.39, 70.79),
        "PAT": (96.01, 95.83, 96.15, 95.97),
        "SADS": (95.06, 94.80, 95.11, 94.81),
    },
    "fashion-mnist": {
        "NT": (36.66, 33.04, 39.03, 38.01),
        "FAT": (88.26, 88.36, 85.40, 84.72),
        "PAT": (81.32, 81.20, 80.01, 79.84),
        "SADS": (80.86, 80.68, 78.94, 78.59),
    },
    "cifar10": {
        "NT": (36.49, 14.33, 30.77, 4.65),
        "FAT": (75.92, 72.47, 74.07, 68.14),
        "PAT": (77.24, 77.63, 77.66, 77.62),
        "SADS": (75.06, 75.31, 75.19, 75.36),
    },
}
"""Its Table 5: FGSM and MI-FGSM from the first source, then from the second."""

MINIMUM_NORM: dict[str, dict[str, tuple[float, ...]]] = {
    "mnist": {
        "NT": (99.35, 1.837, 100, 1.659),
        "FAT": (99.37, 1.455, 100, 0.798),
        "PAT": (85.68, 4.633, 99, 2.779),
        "SADS": (95.89, 3.692, 100, 2.321),
    },
    "fashion-mnist": {
        "NT": (93.73, 0.796, 100, 0.709),
        "FAT": (93.11, 1.514, 100, 1.167),
        "PAT": (90.29, 2.635, 100, 1.572),
        "SADS": (90.68, 2.305, 100, 1.308),
    },
    "cifar10": {
        "NT": (94.11, 0.162, 100, 0.102),
        "FAT": (94.66, 0.168, 100, 0.058),
        "PAT": (88.72, 1.156, 100, 0.710),
        "SADS": (87.85, 1.089, 100, 0.682),
    },
}
"""Its Table 6: the success rate and mean L2 of DeepFool, then of C&W."""

TEACHER_GUIDED: dict[str, tuple[float | None, ...]] = {
    "pgd": (87.25, 56.22, 55.50, 47.30, 45.90, 46.80, 44.04),
    "denoise": (87.31, None, None, 46.99, 46.65, None, None),
    "lat": (87.80, None, None, 53.84, 53.71, None, 49.12),
    "trades": (84.92, 61.06, None, None, 56.61, 51.98, 53.08),
    "gairat": (85.75, None, None, None, 57.81, None, None),
    "awp": (85.57, 62.90, None, None, 58.14, 55.96, 54.04),
    "mart": (84.17, 67.51, None, None, 58.56, 54.58, None),
    "cat": (77.43, 57.17, None, None, 46.06, 42.28, None),
    "dynamic": (85.03, 63.53, None, None, 48.70, 47.27, None),
    "friendly": (87.00, 65.94, None, None, 49.86, 48.65, 53.51),
    "ates": (86.84, None, None, None, 55.06, None, 50.72),
    "sads": (82.01, 51.99, None, 45.66, None, None, None),
    "jarn": (84.80, 67.20, 50.00, 27.60, 15.50, None, 0.26),
    "igam": (88.70, 54.00, 52.50, 47.60, 45.10, None, None),
    "free": (85.96, None, None, None, 46.82, 46.60, 41.47),
    "teacher-guided": (90.63, 67.84, 63.81, 61.44, 59.59, 61.83, 54.71),
}
"""Sarkar et al.'s CIFAR-10 table: clean, FGSM, PGD-5, PGD-10, PGD-20, C&W and AutoAttack."""
