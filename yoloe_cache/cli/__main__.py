from yoloe_cache.cli import main

main(prog_name="yoloe-cache")
