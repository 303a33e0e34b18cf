import tomllib
import zipfile
from pathlib import Path


def build_wheel(wheel_directory, config_settings=None, metadata_directory=None, root=Path()):
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    name, version = project["name"], project["version"]
    file = Path(wheel_directory, f"{name}-{version}-py3-none-any.whl")
    needs = "".join(f"Requires-Dist: {each}\n" for each in project["dependencies"])
    about = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(file, "w") as wheel:
        for path in filter(Path.is_file, (root / name).rglob("*")):
            wheel.write(path, path.relative_to(root))
        for part, text in about.items():
            wheel.writestr(f"{name}-{version}.dist-info/{part}", text)
    return file.name
