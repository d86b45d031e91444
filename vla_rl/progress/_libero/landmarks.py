"""The classes of things that the detector knows: the hand, LIBERO's objects, and the places where they can go."""

HAND = "hand"

# Each class, and LIBERO's names for what belongs to it.
OBJECTS = {
    "alphabet soup": ["alphabet_soup"],
    "bbq sauce": ["bbq_sauce"],
    "black bowl": ["akita_black_bowl"],
    "book": ["black_book", "yellow_book"],
    "butter": ["butter"],
    "chocolate pudding": ["chocolate_pudding"],
    "cookie box": ["cookies"],
    "cream cheese": ["cream_cheese"],
    "frying pan": ["chefmate_frypan"],
    "ketchup": ["ketchup"],
    "milk": ["milk"],
    "moka pot": ["moka_pot"],
    "orange juice": ["orange_juice"],
    "plate": ["plate"],
    "ramekin": ["glazed_rim_porcelain_ramekin"],
    "red mug": ["red_coffee_mug"],
    "salad dressing": ["salad_dressing", "new_salad_dressing"],
    "tomato sauce": ["tomato_sauce"],
    "white bowl": ["white_bowl"],
    "white mug": ["porcelain_mug"],
    "wine bottle": ["wine_bottle"],
    "yellow and white mug": ["white_yellow_mug"],
}
_PLACES = {
    "basket": ["basket_contain_region"],
    "tray": ["wooden_tray_contain_region"],
    "stove": ["flat_stove_cook_region"],
    "knob": ["flat_stove_button"],
    "rack": ["wine_rack_top_region"],
    "cabinet": ["wooden_cabinet_top_side", "white_cabinet_top_side", "wooden_two_layer_shelf_top_side"],
    "top drawer": ["wooden_cabinet_top_region", "white_cabinet_top_region"],
    "middle drawer": ["wooden_cabinet_middle_region", "white_cabinet_middle_region"],
    "bottom drawer": ["wooden_cabinet_bottom_region", "white_cabinet_bottom_region"],
    "shelf": ["wooden_two_layer_shelf_top_region"],
    "bottom shelf": ["wooden_two_layer_shelf_bottom_region"],
    "microwave": ["microwave_heating_region"],
    "microwave top": ["microwave_top_side"],
    "microwave door": ["microwave_microjoint"],
    "caddy": ["desk_caddy"],
    "left compartment": ["desk_caddy_left_contain_region"],
    "right compartment": ["desk_caddy_right_contain_region"],
    "front compartment": ["desk_caddy_front_contain_region"],
    "back compartment": ["desk_caddy_back_contain_region"],
}
_MEMBERS = {HAND: ["hand"]} | OBJECTS | _PLACES

CLASSES = list(_MEMBERS)
CLASS_OF_KIND = {kind: CLASSES.index(name) for name, kinds in _MEMBERS.items() for kind in kinds}

# Small packages, which the detector may take for each other.
GROCERIES = (
    *("alphabet soup", "tomato sauce"),
    *("butter", "chocolate pudding", "cream cheese"),
    *("bbq sauce", "ketchup", "salad dressing", "milk", "orange juice"),
)

# What must be open before something can go into a place.
LIDS = {f"{level} drawer": f"{level} drawer" for level in ("top", "middle", "bottom")} | {"microwave": "microwave door"}
