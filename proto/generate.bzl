"""C++ code for a .proto file, from the conda environment's protoc."""

def proto_library_cc(name, imports = []):
    """Defines NAME_cc, the messages of NAME.proto.

    Services need no generated code: both ends name a method by its path.

    Args:
      name: the file's name, without its extension.
      imports: the names of all files of this package that it imports, directly or not.
    """
    native.genrule(
        name = name + "_sources",
        srcs = [file + ".proto" for file in [name] + imports],
        outs = [name + ".pb.h", name + ".pb.cc"],
        cmd = "$(location @conda//:bin/protoc) -I./{root} --cpp_out=$(BINDIR)/{root} ./$(location {name}.proto)".format(
            name = name,
            # Empty, unless another workspace depends on this one.
            root = native.package_relative_label(name).workspace_root,
        ),
        tools = ["@conda//:bin/protoc"],
    )
    native.cc_library(
        name = name + "_cc",
        srcs = [name + ".pb.cc"],
        hdrs = [name + ".pb.h"],
        copts = ["-w"],
        deps = [file + "_cc" for file in imports] + ["@conda//:protobuf"],
    )
