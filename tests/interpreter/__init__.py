r"""A strict functional interpreter for the kernels' PTX, so that they run in the tests with no GPU.

In an order for reading:

    ptx, decode                                             text to instructions over 32 lanes, and those to steps
    warp, block, machine                                    divergence, a block's state, scheduling
    memory, shared, tensor_memory, tensor_map, matrices     address spaces, their hazards, and layouts
    arithmetic, control, access, barriers, bulk, chunks, mma, wgmma, tcgen05     the instructions
    cards                                                   which of them each card has
    driver                                                  stands in for `cuda.bindings.driver`

A new pure function of registers is one entry of `arithmetic.FUNCTIONS`. Its pattern must match the whole opcode, so
that an unknown modifier stays an error:

    FUNCTIONS[r"sqrt\.approx\.f32"] = np.sqrt

Any other instruction is a handler in the module of its kind; a new module needs an import in `machine`. A handler gets
the warp, the pattern's groups and the operands. `warp[operand]` reads or writes the executing lanes. A handler that
yields lets other warps run, and one that yields a `Wait` stops its own warp until that is ready:

    @instruction(r"redux\.sync\.(min|max)\.s32")
    def _reduce(warp, name, target, value, members):
        _whole_warp(warp, members)
        warp[target] = getattr(warp[value], name)()
"""
