"""Views of the journal, for people.

    while a run goes on    console.py and progress.py for otptorch's own lines, echo.py for the processes'
    one for each command   why.py, tree.py, logs.py, top.py, metrics.py and report/
    what they say alike    summary.py, incidents.py, tracebacks.py and formatting.py
    how it is shown        display/

A journal holds users' text, and may come from elsewhere. No view lets it steer a terminal or a browser.
rich, Jinja2 and Matplotlib are slow to import, so only the views that draw with them do.
"""
