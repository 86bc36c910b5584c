"""Making traced code believe that it runs on a CUDA GPU, on any machine."""
