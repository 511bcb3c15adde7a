"""The build stage: traces the kernels and assembles packs. Only this package imports the DSL."""
