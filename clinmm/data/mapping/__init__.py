"""Mapping a site's own codes and units to those of a study."""
