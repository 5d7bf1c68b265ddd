"""Views of the journal, for people.

    while a run goes on    console.py for otptorch's own lines, and echo.py for what the processes print
    one for each command   why.py, tree.py, logs.py, top.py, metrics.py, and report.py with charts.py
    what they say alike    summary.py, incidents.py, tracebacks.py and formatting.py
    how it is shown        lines.py and terminal.py

A journal holds users' text, and may come from elsewhere. No view lets it steer a terminal or a browser.
"""
