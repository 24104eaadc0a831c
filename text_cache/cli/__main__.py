from text_cache.cli import main

main(prog_name="text-cache")
