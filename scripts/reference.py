"""Writes the reference tables of the docs from the protos' comments and the metrics. With --check, it only compares."""

import subprocess
import sys
from pathlib import Path

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet, MethodOptions

from scripts.surface import metrics
from tunerd_proto.error_codes import KINDS

ROOT = Path(__file__).parents[1]
MARK = "<!-- `make docs` writes the rest of this page. -->\n"
TYPES = {"STRING": "text", "DOUBLE": "number", "INT32": "integer", "INT64": "integer", "BOOL": "boolean"}
MESSAGE, FIELD, SERVICE, METHOD = 4, 2, 6, 2  # Their numbers in descriptor.proto.


def read_proto(name):
    """Its descriptor, and its comments by their paths in that."""
    command = [Path(sys.executable).with_name("buf"), "build", "--output=-", "--as-file-descriptor-set"]
    files = FileDescriptorSet.FromString(subprocess.check_output(command, cwd=ROOT / "proto")).file
    (file,) = (file for file in files if file.name == f"tunerd_proto/v1/{name}.proto")
    return file, {tuple(each.path): " ".join(each.leading_comments.split()) for each in file.source_code_info.location}


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def spec_keys():
    file, comments = read_proto("spec")
    indices = {f".tunerd.v1.{message.name}": index for index, message in enumerate(file.message_type)}
    sections, seen = [("The top level", ".tunerd.v1.RunSpec", "")], set()
    for title, name, prefix in sections:  # It grows as messages are met.
        rows = []
        for number, field in enumerate(file.message_type[indices[name]].field):
            is_list = field.label == field.LABEL_REPEATED and (field.type_name in indices or not field.type_name)
            kind = TYPES.get(FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_"), "mapping")
            if field.type_name in indices and field.type_name not in seen:
                seen.add(field.type_name)
                sections.append((f"`{prefix}{field.name}`", field.type_name, f"{prefix}{field.name}."))
            meaning = comments[MESSAGE, indices[name], FIELD, number]
            rows.append((f"`{field.name}`", f"{kind} list" if is_list else kind, meaning))
        yield from (f"## {title}", table(("key", "type", "meaning"), rows))


def rpcs():
    file, comments = read_proto("service")

    def row(number, method):
        response = "a stream of " * method.server_streaming + f"`{method.output_type.rpartition('.')[2]}`"
        reads = method.options.idempotency_level == MethodOptions.NO_SIDE_EFFECTS
        return f"`{method.name}`", response, "yes" * reads, comments[SERVICE, 0, METHOD, number]

    rows = [row(*each) for each in enumerate(file.service[0].method)]
    yield from ("## RPCs", table(("RPC", "returns", "read-only", "meaning"), rows))


def metric_names():
    rows = [(f"`{name}`", kind, ", ".join(labels), meaning) for name, kind, labels, meaning in sorted(metrics())]
    yield from ("## Metrics", table(("metric", "type", "labels", "meaning"), rows))


def error_codes():
    def row(kind, codes):
        status, names = "none" if kind.status == "OK" else f"`{kind.status}`", (f"`{code}`" for code in codes.split())
        return status, str(kind.exit_code), "yes" if kind.retryable else "no", ", ".join(names)

    rows = [row(*each) for each in KINDS.items()]
    yield from ("## Codes", table(("gRPC status", "exit code", "can a retry help?", "codes"), rows))


def main(only_check):
    stale = []
    for name, write in {"spec": spec_keys, "api": rpcs, "metrics": metric_names, "errors": error_codes}.items():
        page = ROOT / "docs" / f"{name}.md"
        text = page.read_text().partition(MARK)[0] + MARK + "".join(f"\n{part}\n" for part in write())
        if not only_check:
            page.write_text(text)
        stale += [f"docs/{name}.md"] * (page.read_text() != text)
    return f"{', '.join(stale)}: stale. Run `make docs`." if stale else None


if __name__ == "__main__":
    sys.exit(main("--check" in sys.argv))
