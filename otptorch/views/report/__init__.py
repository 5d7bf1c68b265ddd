"""`otptorch report`: one HTML file that needs nothing else, and has no script.

page.py gathers the facts, templates/ lays them out, and charts.py draws.
"""

from otptorch.views.report.page import write_report

__all__ = ["write_report"]
