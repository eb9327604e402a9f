"""Pascal VOC: an XML file for each image, as Roboflow, CVAT and labelImg export it."""

from pathlib import Path

from trust_jax.data import text
from trust_jax.data.labels.source import Source
from trust_jax.data.labels.table import Annotation, Image, Labels, Role, class_name


def recognises(source: Source) -> bool:
    return any(Source(file).xml.tag == "annotation" for file in _label_files(source)[:1])


def read(source: Source) -> dict[str, Labels]:
    return {"": Labels.from_images([], list(map(_image, _label_files(source))))}


def _label_files(source: Source) -> list[Path]:
    is_one = source.xml.tag == "annotation"
    return [source.path] if is_one else source.files("*.xml", "[Aa]nnotations/**/*.xml", "*/*.xml")


def _image(path: Path) -> Image:
    root, annotations = Source(path).xml, []
    with text.expecting("Pascal VOC XML", path):
        for entry in root.findall("object"):
            corners = {corner.tag: corner.text or "" for corner in entry.iterfind("bndbox/*")}
            x0, y0, x1, y1 = (float(corners[key]) for key in ("xmin", "ymin", "xmax", "ymax"))
            name = class_name(entry.findtext("name"), str(path))
            role = (
                Role.DISTRACTOR if entry.findtext("difficult", "").strip() == "1" else Role.OBJECT
            )
            box = x0 - 1, y0 - 1, x1, y1  # Pixels count from 1, and both corners are inside.
            annotations.append(Annotation(str(path), 0, name, box, None, role))
        width, height = (float(root.findtext(f"size/{key}") or 0) for key in ("width", "height"))
    return Image(path.stem, (width, height), annotations)
