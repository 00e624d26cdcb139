filegroup(
    name = "programs",
    srcs = [
        "//client/ctl:paramctl",
        "//client/examples:libsvm_trainer",
        "//client/python",
        "//server:paramd",
    ],
)

# What deploy/stage.py installs.
filegroup(
    name = "installed",
    srcs = [
        ":programs",
        "//client:libparamd.so",
        "//optimizer/paddle:libpaddle_optimizer.so",
    ],
)
