"""Still images as a viewer shows them. `decoding` says which library reads which kind of file."""
