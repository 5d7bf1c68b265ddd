"""How a message gets from one process to another.

address.py and channel.py are the sockets. packing.py and tensors.py turn values into bytes, and exceptions.py
carries what an endpoint raised.
"""
