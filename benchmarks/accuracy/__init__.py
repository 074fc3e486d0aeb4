"""The accuracy of the masks that each method finds, on Fashion-MNIST."""
