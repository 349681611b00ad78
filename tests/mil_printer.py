"""Prints a program as model.mil text, and a package as a compiled folder.

The forms follow real compiled models where samples exist, and published accounts of the compiler
for nested blocks, optional inputs, images, class labels and several functions.
"""

import json
import shutil

import numpy as np
from feature_packages import WEIGHTS, read_spec

from quantlab.mil.dtypes import DTYPES
from quantlab.mil.values import Constant

_DTYPE_NAMES = {dtype.proto: name for name, dtype in DTYPES.items()}
_OPSETS = {f"CoreML{n}": f"ios{os}" for n, os in {5: 15, 6: 16, 7: 17, 8: 18, 9: 26}.items()}
_ARRAY_TYPES = {65552: "Float16", 65568: "Float32", 65600: "Double", 131104: "Int32"}
_COLOR_SPACES = {10: "Grayscale", 20: "RGB", 30: "BGR", 40: "Grayscale16Half"}


class Printer:
    def __init__(self, version="1.3"):
        self.version = version

    def program(self, program, function_attributes=None):
        functions = "".join(
            self.function(name, program.functions[name], (function_attributes or {}).get(name, ""))
            for name in sorted(program.functions)
        )
        return f"program({self.version})\n{self.attributes(program)}\n{{\n{functions}}}"

    def function(self, name, function, attributes):
        head = f"func {name}<{_OPSETS[function.opset]}>({self.variables(function.inputs)})"
        block = self.block(function.block_specializations[function.opset])
        return f"    {head} {attributes} {block};\n"

    def block(self, block):
        return f"{{\n{''.join(map(self.op, block.operations))}}} -> ({', '.join(block.outputs)})"

    def op(self, op):
        inputs = []
        for name in sorted(op.inputs):
            bound = [b.name or self.literal(b.value) for b in op.inputs[name].arguments]
            inputs.append(f"{name} = {bound[0] if len(bound) == 1 else _joined('()', bound)}")
        blocks = "".join(
            f"\n({self.variables(b.inputs)}) {self.block(b)}" if b.inputs else f"\n{self.block(b)}"
            for b in op.blocks
        )
        outputs = f"{self.variables(op.outputs)} = " if op.outputs else ""
        return f"        {outputs}{op.type}{_joined('()', inputs)}{self.attributes(op)}{blocks};\n"

    def attributes(self, message):
        pairs = sorted(message.attributes.items())
        return _joined("[]", (f"{k} = {self.literal(v)}" for k, v in pairs)) if pairs else ""

    def variables(self, variables):
        return ", ".join(f"{self.type(v.type)} {v.name}" for v in variables)

    def type(self, kind):
        match kind.WhichOneof("type"):
            case "stateType":
                return f"state<{self.type(kind.stateType.wrappedType)}>"
            case "listType":
                return f"list<{self.type(kind.listType.type)}, {_size(kind.listType.length)}>"
            case "dictionaryType":
                parts = kind.dictionaryType.keyType, kind.dictionaryType.valueType
                return f"dict{_joined('<>', map(self.type, parts))}"
        tensor = kind.tensorType
        return self.tensor(_DTYPE_NAMES[tensor.dataType], [_size(d) for d in tensor.dimensions])

    def tensor(self, dtype, sizes=()):
        is_bare = not sizes and self.version != "1.0"
        return dtype if is_bare else f"tensor<{dtype}, {_joined('[]', sizes)}>"

    def literal(self, value):
        return f"{self.type(value.type)}({self.data(value)})"

    def data(self, value):
        if value.HasField("blobFileValue"):
            blob = value.blobFileValue
            path = f'{self.tensor("string")}("{blob.fileName}")'
            return f"BLOBFILE(path = {path}, offset = {self.tensor('uint64')}({blob.offset}))"
        immediate = value.immediateValue
        if immediate.HasField("dictionary"):
            pairs = immediate.dictionary.values
            return _joined("{}", (f"{{{self.data(p.key)}, {self.data(p.value)}}}" for p in pairs))
        if immediate.HasField("list"):
            return _joined("[]", map(self.data, immediate.list.values))
        return nested(Constant(value, None).array().tolist())


def nested(values):
    if isinstance(values, list):
        return _joined("[]", map(nested, values))
    if isinstance(values, float):
        return values.hex() if np.isfinite(values) else str(values)
    return json.dumps(values, ensure_ascii=False)


def _joined(brackets, items):
    return brackets[0] + ", ".join(items) + brackets[1]


def _size(dimension):
    return str(dimension.constant.size) if dimension.HasField("constant") else "?"


def compile_package(source, folder):
    """Lay a package of one program out as an .mlmodelc under `folder`."""
    spec, out = read_spec(source), folder / f"{source.stem}.mlmodelc"
    description, about = spec.description, spec.description.metadata
    described = {f.name: f for f in description.functions} or {"main": description}
    metadata = {
        "specificationVersion": spec.specificationVersion,
        "userDefinedMetadata": dict(about.userDefined),
        "shortDescription": about.shortDescription,
        "version": about.versionString,
        "author": about.author,
        "license": about.license,
        **_schemas(described[description.defaultFunctionName or "main"]),
    }
    if description.functions:
        metadata["defaultFunctionName"] = description.defaultFunctionName
        metadata["functions"] = [{"name": name, **_schemas(f)} for name, f in described.items()]
    for function in spec.mlProgram.functions.values():
        function.inputs.sort(key=lambda variable: variable.name)
        block = function.block_specializations[function.opset]
        if block.operations[-1].type == "classify":
            inputs = block.operations.pop().inputs
            metadata["classLabels"] = (
                Constant(inputs["classes"].arguments[0].value, None).array().tolist()
            )
            block.outputs[:] = [inputs["probabilities"].arguments[0].name]
    attributes = {name: _function_attributes(f.input) for name, f in described.items()}
    (out / "weights").mkdir(parents=True)
    if (source / WEIGHTS).exists():
        shutil.copyfile(source / WEIGHTS, out / "weights" / "weight.bin")
    (out / "model.mil").write_text(Printer().program(spec.mlProgram, attributes), "utf-8")
    (out / "metadata.json").write_text(json.dumps([metadata]))
    return out


def _schemas(described):
    roles = ("input", "output", "state")
    return {f"{role}Schema": [_schema(f) for f in getattr(described, role)] for role in roles}


def _schema(feature):
    kind = feature.type
    schema = {
        "name": feature.name,
        "shortDescription": feature.shortDescription,
        "isOptional": str(int(kind.isOptional)),
    }
    name = kind.WhichOneof("Type").removesuffix("Type")
    schema["type"] = name[0].upper() + name[1:]
    if name in ("multiArray", "state"):
        array = kind.stateType.arrayType if name == "state" else kind.multiArrayType
        schema |= {"dataType": _ARRAY_TYPES[array.dataType], "shape": str(list(array.shape))}
        if ranges := _ranges(array.shapeRange.sizeRanges):
            schema["shapeRange"] = str(ranges)
        if shapes := array.enumeratedShapes.shapes:
            schema["enumeratedShapes"] = str([list(s.shape) for s in shapes])
    elif name == "image":
        image = kind.imageType
        schema |= {"width": str(image.width), "height": str(image.height)}
        schema["colorspace"] = _COLOR_SPACES[image.colorSpace]
        if image.HasField("imageSizeRange"):
            sides = image.imageSizeRange.widthRange, image.imageSizeRange.heightRange
            schema["sizeRange"] = str(_ranges(sides))
        if sizes := image.enumeratedSizes.sizes:
            schema["enumeratedSizes"] = str([[s.width, s.height] for s in sizes])
    elif name == "dictionary":
        schema["keyType"] = "String" if kind.dictionaryType.HasField("stringKeyType") else "Int64"
    return schema


def _ranges(ranges):
    return [[r.lowerBound, r.upperBound] for r in ranges]


def _function_attributes(inputs):
    """Enough for these tests: optional inputs, or one array of flexible shape."""
    arrays = {f.name: f.type.multiArrayType for f in inputs}
    defaults = [
        f'{{"{f.name}", {arrays[f.name].floatDefaultValue or arrays[f.name].intDefaultValue}}}'
        for f in inputs
        if f.type.isOptional
    ]
    if defaults:
        return f"[CoreML_InputDefaultValues = dict<string, fp32>({_joined('{}', defaults)})]"
    name, array = next(iter(arrays.items()))
    shapes = "dict<string, tensor<int32, [?]>>"
    if ranges := _ranges(array.shapeRange.sizeRanges):
        kind = "dict<string, list<tensor<int32, [2]>, ?>>"
        second = f'"RangeDims", {{{{"{name}", {ranges}}}}}'
    elif listed := array.enumeratedShapes.shapes:
        kind = f"dict<string, {shapes}>"
        entries = [f'{{"{i}", {{{{"{name}", {list(s.shape)}}}}}}}' for i, s in enumerate(listed)]
        second = f'"EnumeratedShapes", {_joined("{}", entries[::-1])}'
    else:
        return ""
    first = f'"DefaultShapes", {{{{"{name}", {list(array.shape)}}}}}'
    pair = f"tuple<tuple<string, {shapes}>, tuple<string, {kind}>>"
    return f"[FlexibleShapeInformation = {pair}((({first}), ({second})))]"
