"""The controller: a tree together with its journal, its console and its signals."""
