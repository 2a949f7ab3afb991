"""Detection quality: of whole networks in `__main__`, and of saved features in `features`.

`probing` has the detectors that run the model, on the same networks.

The data is public, and none of it is in this repository:

- `mnist.npz`: MNIST, by LeCun, Cortes and Burges.
- `fashion_mnist_train.npz`: Fashion-MNIST, by Xiao, Rasul and Vollgraf.
- `cifar10_sample.npz`, `cifar100_sample.npz`: CIFAR, by Krizhevsky, Nair and Hinton.
- `textures32.npz`: the Describable Textures Dataset, by Cimpoi et al.
- `clinc150.json`: CLINC150, by Larson et al.
- `electricity.csv`: the New South Wales electricity market, by Harries.
- `uci_concrete.csv`, `uci_power_plant.csv`, `uci_wine_quality_red.csv`: UCI tables by Yeh, by
  Tufekci and Kaya, and by Cortez et al.
- The diabetes table of Efron et al., as scikit-learn bundles it.
- The language reference that Python bundles, by the Python Software Foundation.
"""
