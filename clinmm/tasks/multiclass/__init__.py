"""One of several classes, and perhaps a plan of actions."""
