"""How a view's text reaches the reader, whatever it says.

lines.py has the styled line that views are made of, tables.py lays rows out, and terminal.py writes.
"""
