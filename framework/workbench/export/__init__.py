"""`visionrig export`: writes a trained model as a checked ONNX file."""
