cc_binary(
    name = "libsvm_trainer",
    srcs = [
        "classifier.cc",
        "classifier.h",
        "libsvm.cc",
        "libsvm.h",
        "libsvm_trainer.cc",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//client/ctl:command_line",
        "//client/updater",
    ],
)
