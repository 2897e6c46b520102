"""The gate, which is the one way out of a site, with its clipping, noise, accounting, ledger and masks.

It imports nothing of clinmm but `clinmm.runtime`. `docs/auditing.md` gives the order in which to read it.
"""
