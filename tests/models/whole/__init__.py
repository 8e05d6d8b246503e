"""Small whole models of Boltz, OpenFold3 and Protenix, with inputs for their own featurisers. Nothing is downloaded.

Each module has the same names:

- ``model()``: random weights, in evaluation mode;
- ``features(length)``: a featurised batch of that many tokens, and ``DIMS`` for it;
- ``predict(model, batch)``;
- ``labelled(length)`` and ``loss(model, batch)``: a training step's batch, and the package's own loss;
- ``command(folder, length)``: writes a checkpoint and an input there, and returns the package's command line, which
  ends with the option that names the output folder.
"""
