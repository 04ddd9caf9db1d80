"""Training methods. A new one is a file here and a line in `METHODS`."""

from fastadv.errors import make_unknown_choice_error
from fastadv.methods.ates import Ates
from fastadv.methods.auto import Auto
from fastadv.methods.awp import Awp
from fastadv.methods.base import Context, Method
from fastadv.methods.cat import Cat
from fastadv.methods.denoise import Denoise
from fastadv.methods.dynamic import Dynamic
from fastadv.methods.ensemble import Ensemble
from fastadv.methods.fgsm import Fgsm
from fastadv.methods.fgsm_pgi import FgsmPgi
from fastadv.methods.fgsm_rs import FgsmRandomStart
from fastadv.methods.free import Free
from fastadv.methods.friendly import Friendly
from fastadv.methods.gairat import Gairat
from fastadv.methods.gat import Gat
from fastadv.methods.grad_align import GradAlign
from fastadv.methods.igam import Igam
from fastadv.methods.jarn import Jarn
from fastadv.methods.lat import Lat
from fastadv.methods.liet import Liet
from fastadv.methods.mart import Mart
from fastadv.methods.n_fgsm import NoisyFgsm
from fastadv.methods.normal import Normal
from fastadv.methods.nuat import Nuat
from fastadv.methods.pgd import PgdTraining
from fastadv.methods.sads import Sads
from fastadv.methods.teacher_guided import TeacherGuided
from fastadv.methods.trades import Trades
from fastadv.methods.user_method import import_method_class

__all__ = ["ALIASES", "METHODS", "Context", "Method", "find_method", "load_method"]

METHODS: dict[str, type[Method]] = {
    "auto": Auto,
    "normal": Normal,
    "fgsm": Fgsm,
    "ensemble": Ensemble,
    "pgd": PgdTraining,
    "sads": Sads,
    "teacher-guided": TeacherGuided,
    "trades": Trades,
    "mart": Mart,
    "awp": Awp,
    "gairat": Gairat,
    "friendly": Friendly,
    "cat": Cat,
    "dynamic": Dynamic,
    "ates": Ates,
    "lat": Lat,
    "denoise": Denoise,
    "jarn": Jarn,
    "igam": Igam,
    "free": Free,
    "fgsm-rs": FgsmRandomStart,
    "n-fgsm": NoisyFgsm,
    "grad-align": GradAlign,
    "gat": Gat,
    "nuat": Nuat,
    "fgsm-pgi": FgsmPgi,
    "liet": Liet,
}
ALIASES = {"nt": "normal", "fat": "fgsm", "eat": "ensemble", "pat": "pgd"}
"""The SADS paper's names."""


def find_method(name: str) -> tuple[str, type[Method]]:
    """Look up a built-in method. This imports nothing, so `name` may come from a file."""
    name = ALIASES.get(name.lower(), name.lower())
    if name not in METHODS:
        raise make_unknown_choice_error("method", name, METHODS)
    return name, METHODS[name]


def load_method(name: str) -> tuple[str, type[Method]]:
    """Like `find_method`, but `file.py:Class` is imported, so `name` must come from the user."""
    if ":" in name:
        return name, import_method_class(name)
    return find_method(name)
