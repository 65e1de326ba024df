"""AMD Composable Kernel's names, features and model folders."""
