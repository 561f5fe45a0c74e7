"""`explain`, `diagnose`, `calibrate` and `compare`. All read the program that really runs."""

from jmp_rewrite._inspection.calibration import calibrate
from jmp_rewrite._inspection.comparison import compare
from jmp_rewrite._inspection.diagnosis import diagnose
from jmp_rewrite._inspection.explanation import explain

__all__ = ["calibrate", "compare", "diagnose", "explain"]
