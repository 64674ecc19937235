"""Writes small TFLite models with LiteRT's own schema."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

TYPES = {"f": "FLOAT32", "e": "FLOAT16", "b": "INT8", "B": "UINT8", "i": "INT32", "?": "BOOL"}
TYPES |= {"h": "INT16", "q": "INT64"}


def filled(kind, **fields):
    made = getattr(schema, f"{kind}T")()
    vars(made).update(fields)
    return made


def grid(scale, zero=0, axis=0):
    scales = np.ravel(scale).tolist()
    own = {"scale": scales, "zeroPoint": [zero] * len(scales), "quantizedDimension": axis}
    return {"quantization": filled("QuantizationParameters", **own)}


class File:
    """Writes a model with LiteRT's schema, a subgraph at a time."""

    def __init__(self):
        self.model = filled("Model", version=3, operatorCodes=[], subgraphs=[])
        self.model.buffers = [filled("Buffer")]
        self.begin()

    def begin(self):
        self.graph = filled("SubGraph", tensors=[], inputs=[], outputs=[], operators=[])
        self.model.subgraphs.append(self.graph)

    def tensor(self, shape, kind="f", **fields):
        code = getattr(schema.TensorType, TYPES[kind])
        self.graph.tensors.append(
            filled("Tensor", shape=list(shape), type=code, name="t", **fields)
        )
        return len(self.graph.tensors) - 1

    def input(self, *shape, kind="f", **fields):
        self.graph.inputs.append(self.tensor(shape, kind, **fields))
        return self.graph.inputs[-1]

    def constant(self, values, kind="i", **fields):
        values = np.asarray(values, kind)
        self.model.buffers.append(filled("Buffer", data=np.frombuffer(values.tobytes(), "B")))
        return self.tensor(values.shape, kind, buffer=len(self.model.buffers) - 1, **fields)

    def nibbles(self, values, **fields):
        """Two to a byte, the first in its low half."""
        flat = np.append(values.ravel(), [0] * (values.size % 2)).astype(int) % 16
        at = self.constant(flat[::2] + 16 * flat[1::2], "B", **fields)
        vars(self.graph.tensors[at]).update(shape=list(values.shape), type=schema.TensorType.INT4)
        return at

    def weight(self, *shape):
        return self.constant(np.ones(shape), "f")

    def run(self, operator, inputs, shape, options=None, kind="f", outputs=None, **fields):
        code = getattr(schema.BuiltinOperator, operator, schema.BuiltinOperator.CUSTOM)
        codes = {"builtinCode": code, "deprecatedBuiltinCode": min(code, 127)}
        self.model.operatorCodes.append(filled("OperatorCode", customCode=operator, **codes))
        self.graph.outputs = outputs or [self.tensor(shape, kind)]
        node = filled("Operator", inputs=inputs, outputs=self.graph.outputs)
        node.opcodeIndex = len(self.model.operatorCodes) - 1
        if options:
            node.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            node.builtinOptions = filled(f"{options}Options", **fields)
        self.graph.operators.append(node)
        return self.graph.outputs[0]

    def save(self, folder):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        (folder / "model.tflite").write_bytes(builder.Output())
        return folder / "model.tflite"
