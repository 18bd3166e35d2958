import argparse

parser = argparse.ArgumentParser()
parser.add_argument("--log")
print("logging to", parser.parse_args().log)
