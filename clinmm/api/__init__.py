"""The classes that `import clinmm` offers. They convert arguments and results, and call what the commands call."""
