"""The optional metrics of `[evaluation]`, each as integer sums that can be added across devices."""
